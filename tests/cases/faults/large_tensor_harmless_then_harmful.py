"""In a large tensor a harmless NaN travels far, and a harmful one is made beside it."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "forward", "op": ["log"], "samples": [5]}


def loss_fn(model, batch):
    y = batch["y"]
    for _ in range(12):
        y = y * 1.01
    y = y.log()  # culprit
    known = ~batch["y"].isnan()
    return F.mse_loss(model(batch["x"])[known], y[known])


def build():
    torch.manual_seed(0)
    model = nn.Linear(3, 8192)
    batch = {"x": torch.randn(8, 3), "y": torch.rand(8, 8192) + 1}
    batch["y"][1, :9] = torch.nan
    batch["y"][5, 0] = 0
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
