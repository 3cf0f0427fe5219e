"""Scratch memory holds garbage until it is overwritten column by column. One block is preset to NaN
so the garbage is reproducible."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = None


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.Linear(6, 1)
        self.workspace = torch.empty(16, 8, 6).fill_(float("nan"))

    def forward(self, x):
        staged = self.workspace[: len(x), : x.shape[1]]
        staged.copy_(x)
        out = torch.empty(x.shape[:2])
        for t in range(x.shape[1]):
            out[:, t] = self.cell(staged[:, t]).squeeze(-1)
        return out


def loss_fn(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def build():
    torch.manual_seed(0)
    model = Net()
    return (
        model,
        torch.optim.SGD(model.parameters(), lr=0.01),
        (torch.randn(8, 5, 6), torch.randn(8, 5)),
        loss_fn,
    )
