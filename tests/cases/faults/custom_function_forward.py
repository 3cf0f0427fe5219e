"""A custom Function's forward pass divides by the range of a constant sample."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "forward", "op": ["div"], "samples": [5]}


class Quantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        step = h.abs().amax(1, keepdim=True) / 127
        levels = h / step  # culprit
        return levels.round() * step

    @staticmethod
    def backward(ctx, grad):
        return grad


def loss_fn(model, batch):
    return F.mse_loss(Quantize.apply(model(batch[0])), batch[1])


def build():
    torch.manual_seed(0)
    model = nn.Linear(6, 4, bias=False)
    batch = (torch.randn(8, 6), torch.randn(8, 4))
    batch[0][5] = 0
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
