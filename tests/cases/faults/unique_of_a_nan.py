"""A NaN passes through an operation whose output's shape depends on it."""

import torch
from torch import nn

EXPECTED = {"phase": "forward", "op": ["sqrt"], "samples": [1, 2]}


def loss_fn(model, batch):
    levels = batch.sqrt()  # culprit
    return model(levels.unique()[:, None]).mean()


def build():
    torch.manual_seed(0)
    model = nn.Linear(1, 1)
    batch = torch.tensor([4.0, -1, -2, 9, 16])
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
