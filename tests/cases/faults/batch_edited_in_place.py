"""The step rescales its batch in place, so a careless second run sees different numbers."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "forward", "op": ["log"], "samples": [4]}


def loss_fn(model, batch):
    x, level = batch
    level -= 1.0
    target = level.log()  # culprit
    return F.mse_loss(model(x).squeeze(-1), target)


def build():
    torch.manual_seed(0)
    model = nn.Linear(6, 1)
    level = torch.rand(8) * 0.5 + 1.25
    level[4] = 1.0
    batch = (torch.randn(8, 6), level)
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
