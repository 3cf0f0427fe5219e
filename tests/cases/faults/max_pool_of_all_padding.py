"""Padding is filled with -inf before a max, and one sequence is empty."""

import torch
from torch import nn

EXPECTED = {"phase": "forward", "op": ["addmm"], "samples": [3]}


def loss_fn(model, batch):
    pooled = batch[0].masked_fill(batch[1][..., None], -torch.inf).amax(1)
    return model(pooled).square().mean()  # culprit


def build():
    torch.manual_seed(0)
    model = nn.Linear(3, 2)
    batch = (torch.randn(8, 5, 3), torch.arange(5) >= torch.tensor([5, 2, 3, 0, 4, 5, 1, 2])[:, None])
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
