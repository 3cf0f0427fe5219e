"""A hand-written softmax takes a masked row's maximum, -inf, from itself."""

import torch
from torch import nn

EXPECTED = {"phase": "forward", "op": ["sub"], "samples": [5]}


def loss_fn(model, batch):
    scores = model(batch[0]).masked_fill(batch[1], float("-inf"))
    shifted = scores - scores.amax(1, keepdim=True)  # culprit
    return (shifted.exp() / shifted.exp().sum(1, keepdim=True)).square().mean()


def build():
    torch.manual_seed(0)
    model = nn.Linear(6, 4)
    batch = (torch.randn(8, 6), (torch.arange(4) == 3).repeat(8, 1))
    batch[1][5] = True
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
