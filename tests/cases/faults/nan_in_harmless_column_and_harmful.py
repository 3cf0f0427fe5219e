"""One entry holds a harmless NaN in one sample and a harmful one in another."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "input", "path": "y", "samples": [6]}


def loss_fn(model, batch):
    keep = batch["keep"]
    return F.mse_loss(model(batch["x"])[keep], batch["y"][keep])


def build():
    torch.manual_seed(0)
    model = nn.Linear(4, 2)
    batch = {"x": torch.randn(8, 4), "y": torch.randn(8, 2), "keep": torch.ones(8, dtype=torch.bool)}
    batch["y"][[1, 6]] = torch.nan
    batch["keep"][1] = False
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
