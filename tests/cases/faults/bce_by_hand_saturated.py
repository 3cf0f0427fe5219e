"""A sigmoid rounds to 1, and the logarithm of its complement is -inf."""

import torch
from torch import nn

EXPECTED = {"phase": "forward", "op": ["log"], "samples": [7]}


def loss_fn(model, batch):
    p, y = model(batch[0]).sigmoid().squeeze(1), batch[1]
    hit = y * p.log()
    miss = (1 - y) * (1 - p).log()  # culprit
    return -(hit + miss).mean()


def build():
    torch.manual_seed(0)
    model = nn.Linear(6, 1)
    batch = (torch.randn(8, 6), torch.ones(8))
    batch[0][7] = 30 * model.weight[0].detach().sign()
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
