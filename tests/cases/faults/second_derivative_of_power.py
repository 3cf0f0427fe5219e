"""The first derivative of a power of 1.5 is fine at zero, and the second is not."""

import torch
from torch import nn

EXPECTED = {"phase": "backward", "op": ["pow"], "samples": [5]}


def loss_fn(model, batch):
    x = batch.requires_grad_()
    energy = model(x).abs() ** 1.5  # culprit
    (slope,) = torch.autograd.grad(energy.sum(), x, create_graph=True)
    return (slope - 1).square().mean()


def build():
    torch.manual_seed(0)
    model = nn.Linear(4, 2, bias=False)
    batch = torch.randn(8, 4)
    batch[5] = 0
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
