"""The inputs are laid out (time, batch, feature); one sequence is silent."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "forward", "op": ["div"], "samples": [6]}


def loss_fn(model, batch):
    signal, labels = batch
    peak = signal.abs().amax(dim=(0, 2), keepdim=True)
    scaled = signal / peak  # culprit
    outputs, _ = model(scaled)
    return F.cross_entropy(outputs[-1], labels)


def build():
    torch.manual_seed(0)
    model = nn.GRU(3, 4)
    signal = torch.randn(11, 8, 3)
    signal[:, 6] = 0
    batch = (signal, torch.randint(4, (8,)))
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
