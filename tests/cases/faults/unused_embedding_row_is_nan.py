"""A row that this batch does not look up is NaN."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "parameter", "tensor": "weight", "samples": None}


def loss_fn(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def build():
    torch.manual_seed(0)
    model = nn.Embedding(10, 4)
    model.weight.data[9] = float("nan")
    batch = (torch.arange(8), torch.randn(8, 4))
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
