"""Gamma correction meets a pixel just below zero."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "forward", "op": ["pow"], "samples": [2, 3]}


def loss_fn(model, batch):
    linear = batch**2.2  # culprit
    return F.mse_loss(model(linear), linear)


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(True), nn.Conv2d(4, 3, 1))
    batch = torch.rand(6, 3, 8, 8)
    batch[2:4, 1, 0, 0] = -0.01
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
