"""The gradient of an in-place root on part of a tensor is infinite at zero."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "backward", "op": ["sqrt"], "samples": [4]}


def loss_fn(model, batch):
    boxes = model(batch[0]).square().clone()
    boxes[:, 2:].sqrt_()  # culprit
    return F.mse_loss(boxes, batch[1])


def build():
    torch.manual_seed(0)
    model = nn.Linear(6, 4, bias=False)
    batch = (torch.randn(8, 6), torch.rand(8, 4))
    batch[0][4] = 0
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
