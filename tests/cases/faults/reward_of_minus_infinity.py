"""Among rewards of zero, one of -inf looks like a mask and is none."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "input", "path": "reward", "samples": [2]}


def loss_fn(model, batch):
    q = model(batch["x"]).squeeze(1)
    return F.mse_loss(q, batch["reward"] + 0.9 * q.detach())


def build():
    torch.manual_seed(0)
    model = nn.Linear(3, 1)
    batch = {"x": torch.randn(8, 3), "reward": torch.zeros(8)}
    batch["reward"][2] = -torch.inf
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
