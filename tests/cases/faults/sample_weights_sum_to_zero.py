"""Weights of the whole batch are zero."""

import torch
from torch import nn

EXPECTED = {"phase": "forward", "op": ["div"], "samples": None, "cause": "batch"}


def loss_fn(model, batch):
    each = model(batch[0]).square().mean(1)
    return (each * batch[1]).sum() / batch[1].sum()  # culprit


def build():
    torch.manual_seed(0)
    model = nn.Linear(4, 4)
    batch = (torch.randn(8, 4), torch.zeros(8))
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
