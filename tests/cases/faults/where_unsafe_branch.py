"""torch.where kept an overflowing exponential out of the loss, yet the gradients were NaN."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "backward", "op": ["exp"], "samples": [5]}


class Positive(nn.Module):
    def __init__(self):
        super().__init__()
        self.inp = nn.Linear(6, 4)

    def forward(self, x):
        h = self.inp(x)
        low = torch.exp(h)  # culprit
        high = h + 1
        return torch.where(h < 0, low, high)


def loss_fn(model, batch):
    return F.l1_loss(model(batch[0]), batch[1])


def build():
    torch.manual_seed(0)
    model = Positive()
    x = torch.randn(8, 6)
    x[5] = 200 * model.inp.weight[0].detach().sign()
    return model, torch.optim.SGD(model.parameters(), lr=0.01), (x, torch.rand(8, 4)), loss_fn
