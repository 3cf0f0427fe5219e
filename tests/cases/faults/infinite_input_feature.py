"""A log-mel feature of silence arrived as -inf."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "input", "path": "0", "samples": [7]}


def loss_fn(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(3, 4, 3), nn.GroupNorm(2, 4), nn.Flatten(), nn.Linear(32, 2))
    batch = (torch.randn(9, 3, 10), torch.randn(9, 2))
    batch[0][7, :, 4] = float("-inf")
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
