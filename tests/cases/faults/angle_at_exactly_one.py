"""A saturated tanh keeps acos finite, but not its slope."""

import torch
from torch import nn

EXPECTED = {"phase": "backward", "op": ["acos"], "samples": [6]}


def loss_fn(model, batch):
    cosine = model(batch).tanh()
    return cosine.acos().mean()  # culprit


def build():
    torch.manual_seed(0)
    model = nn.Linear(6, 1)
    batch = torch.randn(8, 6)
    batch[6] = 50 * model.weight[0].detach().sign()
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
