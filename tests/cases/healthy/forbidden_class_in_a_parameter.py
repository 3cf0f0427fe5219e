"""A bias of -inf forbids a class for good."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = None


def loss_fn(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def build():
    torch.manual_seed(0)
    model = nn.Linear(6, 4)
    model.bias.data[3] = float("-inf")
    batch = (torch.randn(8, 6), torch.randint(3, (8,)))
    return model, torch.optim.Adam(model.parameters()), batch, loss_fn
