"""A frozen parameter holds upper bounds, one of them infinite."""

import torch
from torch import nn

EXPECTED = None


def loss_fn(model, batch):
    return model(batch).clamp(max=model.high).square().mean()


def build():
    torch.manual_seed(0)
    model = nn.Linear(3, 2)
    model.high = nn.Parameter(torch.tensor([1.0, torch.inf]), requires_grad=False)
    batch = torch.randn(5, 3)
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
