"""Of two roots at zero, the gradient of the first is stopped by a ReLU and that of the second is not."""

import torch
from torch import nn

EXPECTED = {"phase": "backward", "op": ["sqrt"], "samples": [6]}


def loss_fn(model, batch):
    h = model(batch)
    length = h.square().sum(1).sqrt()  # culprit
    positive = h.relu().sqrt()
    return length.mean() + positive.mean()


def build():
    torch.manual_seed(0)
    model = nn.Linear(6, 4, bias=False)
    batch = torch.randn(8, 6)
    batch[6] = 0
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
