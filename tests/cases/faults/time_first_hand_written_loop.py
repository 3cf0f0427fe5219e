"""A hand-written recurrence runs over the first axis of a lone tensor."""

import torch
from torch import nn

EXPECTED = {"phase": "forward", "op": ["log"], "samples": [1]}


def loss_fn(model, batch):
    state = None
    for step in batch:
        state = model(step.log(), state)  # culprit
    return state.square().mean()


def build():
    torch.manual_seed(0)
    model = nn.RNNCell(3, 4)
    batch = torch.rand(7, 5, 3)
    batch[4, 1, 2] = -1
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
