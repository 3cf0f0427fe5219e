"""A per-sample function runs under vmap."""

import torch
from torch import nn

EXPECTED = {"phase": "backward", "op": ["sqrt"], "samples": [4]}


def one(h):
    return h.square().sum().sqrt()  # culprit


def loss_fn(model, batch):
    return torch.vmap(one)(model(batch)).mean()


def build():
    torch.manual_seed(0)
    model = nn.Linear(4, 2, bias=False)
    batch = torch.rand(8, 4)
    batch[4] = 0
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
