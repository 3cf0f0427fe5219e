"""The loss is finite in float32, but one target makes a gradient too large for float16."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "backward", "op": ["_to_copy"], "samples": [2]}


def loss_fn(model, batch):
    out = model(batch[0]).float()  # culprit
    return F.mse_loss(out, batch[1])


def build():
    torch.manual_seed(0)
    model = nn.Linear(6, 1).half()
    batch = (torch.randn(8, 6).half(), torch.randn(8, 1))
    batch[1][2] = 1e7
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
