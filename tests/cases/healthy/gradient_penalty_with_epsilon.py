"""A gradient penalty with an epsilon under its root."""

import torch
from torch import nn

EXPECTED = None


def loss_fn(model, batch):
    x = batch.requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    length = slope.square().sum(1).add(1e-12).sqrt()
    return (length - 1).square().mean()


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 16, bias=False), nn.ReLU(), nn.Linear(16, 1))
    batch = torch.randn(8, 6)
    batch[3] = 0
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
