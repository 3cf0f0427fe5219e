"""A graph convolution scales by a power of the degree, and one graph has an isolated node."""

import torch
from torch import nn

EXPECTED = {"phase": "forward", "op": ["pow"], "samples": [4]}


def loss_fn(model, batch):
    scale = batch["adjacency"].sum(-1).pow(-0.5)  # culprit
    return ((scale[..., None] * batch["adjacency"]) @ model(batch["x"])).mean()


def build():
    torch.manual_seed(0)
    model = nn.Linear(6, 4)
    batch = {"adjacency": torch.ones(8, 5, 5), "x": torch.randn(8, 5, 6)}
    batch["adjacency"][4, 2] = 0
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
