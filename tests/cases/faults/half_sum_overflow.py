"""A summed loss passes the float16 range, though no sample is unusual."""

import torch
from torch import nn

EXPECTED = {"phase": "forward", "op": ["sum"], "samples": None}


def loss_fn(model, batch):
    errors = (model(batch[0]) - batch[1]).square()
    return errors.sum()  # culprit


def build():
    torch.manual_seed(0)
    model = nn.Linear(6, 50).half()
    batch = (torch.randn(16, 6).half(), torch.full((16, 50), 10.0).half())
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
