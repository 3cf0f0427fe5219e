"""Observers start with +inf and -inf as their minimum and maximum, and one on an unused branch
keeps them for good."""

import torch
from torch import nn
from torch.ao.quantization import FakeQuantize, MinMaxObserver
from torch.nn import functional as F

EXPECTED = None


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.inp = nn.Linear(6, 8)
        self.quant = FakeQuantize()
        self.export_observer = MinMaxObserver()
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.quant(self.inp(x).relu()))


def loss_fn(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def build():
    torch.manual_seed(0)
    model = Net()
    return (
        model,
        torch.optim.SGD(model.parameters(), lr=0.01),
        (torch.randn(8, 6), torch.randint(3, (8,))),
        loss_fn,
    )
