"""A NaN leaves torch through item() and comes back as a weight."""

import torch
from torch import nn

EXPECTED = {"phase": "forward", "op": ["div"], "samples": [1]}


def loss_fn(model, batch):
    x, hits, tries = batch
    rates = hits / tries  # culprit
    return rates.mean().item() * model(x).square().mean()


def build():
    torch.manual_seed(0)
    model = nn.Linear(6, 1)
    batch = (torch.randn(8, 6), torch.zeros(8), torch.ones(8))
    batch[2][1] = 0
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
