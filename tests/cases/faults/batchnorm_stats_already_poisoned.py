"""Fine-tuning with frozen BatchNorm was NaN at once because the checkpoint's running variance had
been spoiled earlier."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "parameter", "tensor": "1.running_var", "samples": None}


def loss_fn(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))
    model[1].running_var[2] = float("nan")
    model[1].eval()
    return (
        model,
        torch.optim.SGD(model.parameters(), lr=0.01),
        (torch.randn(8, 6), torch.randint(3, (8,))),
        loss_fn,
    )
