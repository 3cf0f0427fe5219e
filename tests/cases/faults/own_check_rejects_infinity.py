"""The step raises if its loss is not finite."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "forward", "op": ["log"], "samples": [6]}


def loss_fn(model, batch):
    loss = F.mse_loss(model(batch[0]), batch[1].log())  # culprit
    if not torch.isfinite(loss):
        raise FloatingPointError(f"Loss is {loss.item()}, stopping training")
    return loss


def build():
    torch.manual_seed(0)
    model = nn.Linear(4, 1)
    batch = (torch.randn(8, 4), torch.rand(8, 1))
    batch[1][6] = 0
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
