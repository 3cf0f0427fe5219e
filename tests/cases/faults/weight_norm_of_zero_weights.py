"""A layer that starts at zero has no direction to normalise."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "forward", "op": ["weight_norm_interface"], "samples": None}


def loss_fn(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])  # culprit


def build():
    torch.manual_seed(0)
    layer = nn.Linear(6, 2)
    nn.init.zeros_(layer.weight)
    model = nn.Sequential(nn.utils.parametrizations.weight_norm(layer))
    batch = (torch.randn(8, 6), torch.randn(8, 2))
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
