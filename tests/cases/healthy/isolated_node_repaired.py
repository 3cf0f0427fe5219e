"""The infinite scale of an isolated node is overwritten before it is used."""

import torch
from torch import nn

EXPECTED = None


def loss_fn(model, batch):
    scale = batch["adjacency"].sum(-1).pow(-0.5)
    scale[scale.isinf()] = 0
    return ((scale[..., None] * batch["adjacency"]) @ model(batch["x"])).mean()


def build():
    torch.manual_seed(0)
    model = nn.Linear(6, 4)
    batch = {"adjacency": torch.ones(8, 5, 5), "x": torch.randn(8, 5, 6)}
    batch["adjacency"][4, 2] = 0
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
