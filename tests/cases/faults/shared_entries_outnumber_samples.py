"""Positions and a mask over time are shared by all samples, and outnumber their entries."""

import torch
from torch import nn

EXPECTED = {"phase": "input", "path": "x", "samples": [6]}


def loss_fn(model, batch):
    return (model(batch["x"] + batch["position"]).squeeze(-1) * batch["discount"]).square().mean()


def build():
    torch.manual_seed(0)
    model = nn.Linear(4, 1)
    batch = {"position": torch.randn(5, 4), "discount": torch.rand(5), "x": torch.randn(8, 5, 4)}
    batch["x"][6, 2, 1] = float("nan")
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
