"""Dropout zeroes both features of one sample, which is then normalised. Any sample there would do."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "forward", "op": ["div"], "samples": None}


def loss_fn(model, batch):
    h = F.dropout(model(batch), 0.25)
    return (h / h.norm(dim=1, keepdim=True)).mean()  # culprit


def build():
    torch.manual_seed(0)
    model = nn.Linear(6, 2)
    batch = torch.randn(8, 6)
    torch.manual_seed(48)
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
