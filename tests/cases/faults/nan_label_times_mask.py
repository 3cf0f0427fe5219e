"""Missing labels are NaN, and multiplying by a mask does not remove them."""

import torch
from torch import nn

EXPECTED = {"phase": "input", "path": "y", "samples": [0, 3, 9]}


def loss_fn(model, batch):
    known = ~batch["y"].isnan()
    return ((model(batch["x"]) - batch["y"]).square() * known).sum() / known.sum()


def build():
    torch.manual_seed(0)
    model = nn.Linear(6, 3)
    batch = {"x": torch.randn(12, 6), "y": torch.randn(12, 3)}
    batch["y"][[0, 3, 9], 1] = float("nan")
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
