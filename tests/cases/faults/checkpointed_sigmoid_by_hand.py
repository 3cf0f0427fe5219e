"""A hand-written sigmoid overflows harmlessly going forward, and again when a checkpoint recomputes it."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

EXPECTED = {"phase": "backward", "op": ["exp"], "samples": [6]}


def gate(h):
    decay = torch.exp(-h)  # culprit
    return 1 / (1 + decay)


def loss_fn(model, batch):
    return F.mse_loss(checkpoint(gate, model(batch[0]), use_reentrant=False), batch[1])


def build():
    torch.manual_seed(0)
    model = nn.Linear(6, 4)
    batch = (torch.randn(8, 6), torch.rand(8, 4))
    batch[0][6] *= 1000
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
