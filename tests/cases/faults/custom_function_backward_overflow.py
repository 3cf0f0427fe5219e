"""An activation with a hand-written backward had a stable forward pass but NaN gradients for large
inputs."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "backward", "op": ["smoothramp"], "samples": [2]}


class SmoothRamp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        ctx.save_for_backward(h)
        return F.softplus(h)

    @staticmethod
    def backward(ctx, grad):
        grown = ctx.saved_tensors[0].exp()
        return grad * grown / (1 + grown)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.inp = nn.Linear(6, 8)
        self.head = nn.Linear(8, 1)

    def forward(self, x):
        h = self.inp(x)
        h = SmoothRamp.apply(h)  # culprit
        return self.head(h).squeeze(-1)


def loss_fn(model, batch):
    return F.l1_loss(model(batch[0]), batch[1])


def build():
    torch.manual_seed(0)
    model = Net()
    x = torch.randn(8, 6)
    x[2] = 200 * model.inp.weight[0].detach().sign()
    return model, torch.optim.SGD(model.parameters(), lr=0.01), (x, torch.randn(8)), loss_fn
