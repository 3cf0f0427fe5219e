"""Spectrograms share their first axis and differ in length."""

import torch
from torch import nn

EXPECTED = {"phase": "forward", "op": ["log"], "samples": [4]}


def loss_fn(model, batch):
    pooled = torch.stack([mel.log().mean(1) for mel in batch])  # culprit
    return model(pooled).square().mean()


def build():
    torch.manual_seed(0)
    model = nn.Linear(10, 1)
    batch = [torch.rand(10, 3 + n) for n in range(6)]
    batch[4][2, 1] = 0
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
