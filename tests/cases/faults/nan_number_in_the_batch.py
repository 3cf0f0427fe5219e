"""The batch carries a temperature that is NaN."""

import torch
from torch import nn

EXPECTED = {"phase": "input", "path": "temperature", "samples": None}


def loss_fn(model, batch):
    return (model(batch["x"]) / batch["temperature"]).mean()


def build():
    torch.manual_seed(0)
    model = nn.Linear(6, 1)
    batch = {"x": torch.randn(8, 6), "temperature": float("nan")}
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
