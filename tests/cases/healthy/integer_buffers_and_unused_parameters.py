"""The model has integer and boolean buffers, a frozen layer, a head that never gets a gradient and
a parameter with no elements."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = None


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(6, 8).requires_grad_(False)
        self.norm = nn.BatchNorm1d(8)
        self.head = nn.Linear(8, 3)
        self.spare_head = nn.Linear(8, 5)
        self.device_marker = nn.Parameter(torch.empty(0))
        self.register_buffer("order", torch.randperm(8))
        self.register_buffer("active", torch.arange(8) > 0)

    def forward(self, x):
        return self.head(self.norm(self.frozen(x))[:, self.order] * self.active)


def loss_fn(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def build():
    torch.manual_seed(0)
    model = Net()
    return (
        model,
        torch.optim.AdamW(model.parameters(), lr=0.01),
        (torch.randn(8, 6), torch.randint(3, (8,))),
        loss_fn,
    )
