"""A running variance is negative in eval mode."""

import torch
from torch import nn

EXPECTED = {"phase": "forward", "op": ["batch_norm"], "module": "1", "samples": None, "cause": "model"}


def loss_fn(model, batch):
    return model(batch).square().mean()  # culprit


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4).eval())
    model[1].running_var[2] = -1
    batch = torch.randn(8, 4)
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
