"""The embedding's gradient is a sparse tensor, which ordinary finiteness checks cannot read."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = None


def loss_fn(model, batch):
    return F.mse_loss(model(batch[0]).sum(1), batch[1])


def build():
    torch.manual_seed(0)
    model = nn.Embedding(100, 4, sparse=True)
    optimizer = torch.optim.SparseAdam(model.parameters(), lr=0.01)
    return model, optimizer, (torch.randint(100, (8, 5)), torch.randn(8, 4)), loss_fn
