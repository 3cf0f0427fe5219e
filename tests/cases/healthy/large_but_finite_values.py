"""Every value is finite, but summing or squaring the input, the mask or the gradient to test it
would overflow."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = None


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(6, 5)
        lowest = torch.finfo(torch.float32).min
        self.register_buffer("mask", torch.tensor([0.0, 0.0, 0.0, lowest, lowest]))

    def forward(self, counts):
        return self.head(counts.float() / 60000) + self.mask


def loss_fn(model, batch):
    return 1e22 * F.cross_entropy(model(batch[0]), batch[1])


def build():
    torch.manual_seed(0)
    model = Net()
    counts = (30000 + 30000 * torch.rand(8, 6)).half()
    return model, torch.optim.SGD(model.parameters(), lr=1e-23), (counts, torch.randint(3, (8,))), loss_fn
