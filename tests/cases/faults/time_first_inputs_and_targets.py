"""Inputs and targets both have time first, so only the LSTM says which axis has the samples."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "input", "path": "0", "samples": [2]}


def loss_fn(model, batch):
    return F.mse_loss(model(batch[0])[0], batch[1])


def build():
    torch.manual_seed(0)
    model = nn.LSTM(3, 4)
    batch = (torch.randn(10, 6, 3), torch.randn(10, 6, 4))
    batch[0][7, 2, 0] = float("nan")
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
