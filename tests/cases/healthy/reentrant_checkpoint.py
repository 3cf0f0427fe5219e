"""Reentrant checkpointing around a safe normalisation."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

EXPECTED = None


class Block(nn.Module):
    def forward(self, h):
        power = h.square().mean(-1, keepdim=True)
        size = (power + 1e-6).sqrt()
        return h / (size + 1e-6)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.inp = nn.Linear(6, 4, bias=False)
        self.block = Block()

    def forward(self, x):
        return checkpoint(self.block, self.inp(x), use_reentrant=True)


def loss_fn(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def build():
    torch.manual_seed(0)
    model = Net()
    batch = [torch.randn(8, 6), torch.randn(8, 4)]
    batch[0][1] = 0
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
