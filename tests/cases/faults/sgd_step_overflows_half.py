"""Gradients are finite, but the update takes a float16 weight out of range."""

import torch
from torch import nn

EXPECTED = {"phase": "optimizer", "tensor": "weight", "samples": [3]}


def loss_fn(model, batch):
    return model(batch).float().mean()


def build():
    torch.manual_seed(0)
    model = nn.Linear(6, 1).half()
    batch = torch.randn(8, 6).half()
    batch[3, 0] = 60000
    return model, torch.optim.SGD(model.parameters(), lr=100), batch, loss_fn
