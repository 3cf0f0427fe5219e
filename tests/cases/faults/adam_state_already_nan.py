"""The optimizer's state came out of a checkpoint with a NaN in it."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "optimizer", "tensor": "bias", "samples": None}


def loss_fn(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def build():
    torch.manual_seed(0)
    model = nn.Linear(6, 2)
    batch = (torch.randn(8, 6), torch.randn(8, 2))
    optimizer = torch.optim.Adam(model.parameters())
    loss_fn(model, batch).backward()
    optimizer.step()
    optimizer.state[model.bias]["exp_avg"][0] = float("nan")
    return model, optimizer, batch, loss_fn
