"""A root at zero, inside a block that reentrant checkpointing runs again."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

EXPECTED = {"phase": "backward", "op": ["sqrt"], "samples": [1], "module": "block"}


class Block(nn.Module):
    def forward(self, h):
        power = h.square().mean(-1, keepdim=True)
        size = power.sqrt()  # culprit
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
