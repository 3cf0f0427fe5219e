"""A focal loss with gamma below one gave NaN gradients as soon as one sample was classified with
full confidence."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "backward", "op": ["pow"], "samples": [1]}


def loss_fn(model, batch):
    x, y = batch
    plain = F.cross_entropy(model(x), y, reduction="none")
    doubt = 1 - torch.exp(-plain)
    weight = doubt**0.5  # culprit
    return (weight * plain).mean()


def build():
    torch.manual_seed(0)
    model = nn.Linear(6, 3)
    x, y = torch.randn(8, 6), torch.randint(3, (8,))
    x[1] *= 500
    y[1] = model(x)[1].argmax()
    return model, torch.optim.SGD(model.parameters(), lr=0.01), (x, y), loss_fn
