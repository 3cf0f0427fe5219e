"""Classes are masked with -inf, and no label is among them."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = None


def loss_fn(model, batch):
    logits = model(batch["x"]).masked_fill(batch["barred"], float("-inf"))
    return F.cross_entropy(logits, batch["y"])


def build():
    torch.manual_seed(0)
    model = nn.Linear(6, 4)
    batch = {
        "x": torch.randn(8, 6),
        "barred": (torch.arange(4) == 3).repeat(8, 1),
        "y": torch.randint(3, (8,)),
    }
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
