"""A mask is made by multiplying with -inf, which is NaN wherever it should be zero."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "forward", "op": ["mul"], "samples": None}


def loss_fn(model, batch):
    bias = (1 - batch["keep"]) * float("-inf")  # culprit
    return F.cross_entropy(model(batch["x"]) + bias, batch["y"])


def build():
    torch.manual_seed(0)
    model = nn.Linear(6, 4)
    batch = {"x": torch.randn(8, 6), "keep": (torch.arange(4) < 3).float().repeat(8, 1)}
    batch["y"] = torch.randint(3, (8,))
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
