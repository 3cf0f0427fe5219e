"""The loss was finite but all weights became NaN when a pair held the same item twice."""

import torch
from torch import nn

EXPECTED = {"phase": "backward", "op": ["sqrt"], "samples": [3]}


def loss_fn(model, batch):
    left, right = batch
    gap = model(left) - model(right)
    squared = (gap * gap).sum(-1)
    distance = squared.sqrt()  # culprit
    return (distance + 0.1).log1p().mean()


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 4))
    left, right = torch.randn(8, 6), torch.randn(8, 6)
    right[3] = left[3]
    return model, torch.optim.SGD(model.parameters(), lr=0.01), (left, right), loss_fn
