"""The epsilon of F.normalize is zero in float16."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "forward", "op": ["div"], "samples": [3]}


def loss_fn(model, batch):
    unit = F.normalize(model(batch), dim=1)  # culprit
    return unit.float().mean()


def build():
    torch.manual_seed(0)
    model = nn.Linear(6, 4, bias=False).half()
    batch = torch.randn(8, 6).half()
    batch[3] = 0
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
