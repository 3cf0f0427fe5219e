"""Missing labels are NaN and are dropped before any arithmetic."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = None


def loss_fn(model, batch):
    known = ~batch["y"].isnan()
    return F.mse_loss(model(batch["x"])[known], batch["y"][known])


def build():
    torch.manual_seed(0)
    model = nn.Linear(6, 4)
    y = torch.randn(12, 4)
    y[torch.rand(12, 4) < 0.3] = float("nan")
    return model, torch.optim.SGD(model.parameters(), lr=0.01), {"x": torch.randn(12, 6), "y": y}, loss_fn
