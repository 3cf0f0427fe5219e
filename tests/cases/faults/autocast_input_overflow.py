"""Autocast's own cast of an unscaled feature overflows."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "forward", "op": ["_to_copy"], "samples": [5], "module": "0"}


def loss_fn(model, batch):
    with torch.autocast(torch.get_default_device().type, dtype=torch.float16):
        out = model(batch[0])  # culprit
    return F.mse_loss(out.float(), batch[1])


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 1))
    batch = (torch.randn(8, 6), torch.randn(8, 1))
    batch[0][5, 0] = 1e6
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
