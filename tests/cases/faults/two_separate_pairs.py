"""Two pairs of duplicates."""

import torch
from torch import nn

EXPECTED = {"phase": "backward", "op": ["sqrt"], "samples": [0, 3, 6, 15]}


def loss_fn(model, batch):
    z = model(batch)
    i, j = torch.triu_indices(len(z), len(z), 1)
    return (z[i] - z[j]).pow(2).sum(1).sqrt().mean()  # culprit


def build():
    torch.manual_seed(0)
    model = nn.Embedding(50, 4)
    batch = torch.arange(16)
    batch[15] = 0
    batch[6] = 3
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
