"""A check of the boxes fails, because they are NaN."""

import torch
from torch import nn

EXPECTED = {"phase": "forward", "op": ["sqrt"], "samples": [2]}


def area(boxes):
    assert (boxes[:, 2:] >= boxes[:, :2]).all()
    return (boxes[:, 2:] - boxes[:, :2]).prod(1)


def loss_fn(model, batch):
    sides = batch[1].sqrt()  # culprit
    corners = model(batch[0])
    return area(torch.cat([corners, corners + sides], 1)).mean()


def build():
    torch.manual_seed(0)
    model = nn.Linear(3, 2)
    batch = (torch.rand(8, 3), torch.rand(8, 2))
    batch[1][2, 0] = -1e-6
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
