"""The phase of a silent clip is taken from complex numbers divided by their size."""

import torch
from torch import nn

EXPECTED = {"phase": "forward", "op": ["div"], "samples": [2]}


def loss_fn(model, batch):
    bins = torch.fft.rfft(batch)
    phase = bins / bins.abs()  # culprit
    return model(torch.view_as_real(phase).flatten(1)).square().mean()


def build():
    torch.manual_seed(0)
    model = nn.Linear(10, 1)
    batch = torch.randn(6, 8)
    batch[2] = 0
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
