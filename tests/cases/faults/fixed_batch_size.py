"""The model has a state for each slot of the batch, so it runs at one size only."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "forward", "op": ["log"], "samples": [1, 6]}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, 1)
        self.register_buffer("state", torch.zeros(8, 4))

    def forward(self, x):
        levels = x.flatten().log().view(8, 4).flip(1)  # culprit
        return self.head(torch.cat([levels, self.state], 1))


def loss_fn(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def build():
    torch.manual_seed(0)
    model = Net()
    batch = (torch.rand(8, 4), torch.randn(8, 1))
    batch[0][[1, 6], 2] = 0
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
