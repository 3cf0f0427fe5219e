"""An angular loss became NaN when a slightly too long label vector made a cosine exceed one."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "forward", "op": ["acos"], "samples": [1]}


def loss_fn(model, batch):
    x, direction = batch
    predicted = F.normalize(model(x), dim=-1)
    cosine = (predicted * direction).sum(-1)
    angle = torch.acos(cosine)  # culprit
    return angle.rad2deg().mean()


def build():
    torch.manual_seed(0)
    model = nn.Linear(6, 3)
    x = torch.randn(8, 6)
    direction = F.normalize(torch.randn(8, 3), dim=-1)
    direction[1] = 1.0001 * F.normalize(model(x).detach(), dim=-1)[1]
    return model, torch.optim.SGD(model.parameters(), lr=0.01), (x, direction), loss_fn
