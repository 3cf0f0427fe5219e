"""In half precision an activation of a few hundred was squared for a variance term and left the
fp16 range."""

import torch
from torch import nn

EXPECTED = {"phase": "forward", "op": ["pow"], "samples": [1]}


def loss_fn(model, batch):
    h = model(batch)
    centred = h - h.mean(-1, keepdim=True)
    squares = centred.pow(2)  # culprit
    variance = squares.float().mean(-1)
    return (variance + 1).log().mean()


def build():
    torch.manual_seed(0)
    model = nn.Linear(6, 8).half()
    x = torch.randn(8, 6)
    x[1] *= 1500
    return model, torch.optim.SGD(model.parameters(), lr=0.01), x.half(), loss_fn
