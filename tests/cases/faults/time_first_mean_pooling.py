"""Time comes first and is averaged away, so only the labels say which axis has the samples."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "input", "path": "0", "samples": [5]}


def loss_fn(model, batch):
    return F.cross_entropy(model(batch[0].mean(0)), batch[1])


def build():
    torch.manual_seed(0)
    model = nn.Linear(6, 4)
    batch = (torch.randn(11, 8, 6), torch.randint(4, (8,)))
    batch[0][3, 5, 1] = float("nan")
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
