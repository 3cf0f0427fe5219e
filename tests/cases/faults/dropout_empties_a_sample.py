"""Dropout zeroes both features of one sample, which is then normalised. Any sample there would do."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "forward", "op": ["div"], "samples": None}


def loss_fn(model, batch):
    h = F.dropout(model(batch), 0.25)
    return (h / h.norm(dim=1, keepdim=True)).mean()  # culprit


def empties_one_sample(seed):
    """The masks differ between versions of torch."""
    torch.manual_seed(seed)
    return (F.dropout(torch.ones(8, 2), 0.25) == 0).all(1).sum() == 1


def build():
    torch.manual_seed(0)
    model = nn.Linear(6, 2)
    batch = torch.randn(8, 6)
    torch.manual_seed(next(filter(empties_one_sample, range(48, 1000))))
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
