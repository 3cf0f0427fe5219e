"""A batch holds a list of two views and labels."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "forward", "op": ["div"], "samples": [1]}


def loss_fn(model, batch):
    views, _ = batch
    z = model(torch.cat(views))
    z = z / z.norm(dim=1, keepdim=True)  # culprit
    a, b = z.chunk(2)
    return F.cross_entropy(a @ b.T, torch.arange(len(a)))


def build():
    torch.manual_seed(0)
    model = nn.Linear(4, 4, bias=False)
    batch = ([torch.randn(6, 4), torch.randn(6, 4)], torch.arange(6))
    batch[0][1][1] = 0
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
