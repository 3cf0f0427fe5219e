"""The singular values of a blank sample are all equal."""

import torch
from torch import nn

EXPECTED = {"phase": "backward", "op": ["linalg_svd"], "samples": [1]}


def loss_fn(model, batch):
    u, _, vh = torch.linalg.svd(model(batch) + torch.eye(3))  # culprit
    return (u @ vh)[:, 0].sum()


def build():
    torch.manual_seed(0)
    model = nn.Linear(3, 3, bias=False)
    batch = torch.randn(6, 3, 3)
    batch[1] = 0
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
