"""Class weights are one over counts taken elsewhere, and one class was never counted."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "forward", "op": ["nll_loss"], "samples": [2]}


def loss_fn(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], weight=WEIGHTS)  # culprit


WEIGHTS = 1 / torch.tensor([3.0, 0, 2, 1])


def build():
    torch.manual_seed(0)
    model = nn.Linear(6, 4)
    batch = (torch.randn(8, 6), torch.tensor([0, 2, 1, 3, 0, 0, 2, 3]))
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
