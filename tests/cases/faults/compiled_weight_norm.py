"""A compiled model with the older weight_norm, which cannot be deep-copied; one row is all zero."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "forward", "op": ["div"], "samples": [7]}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.utils.weight_norm(nn.Linear(6, 3))

    def forward(self, counts):
        shares = counts / counts.sum(1, keepdim=True)  # culprit
        return self.head(shares)


def loss_fn(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def build():
    torch.manual_seed(0)
    model = torch.compile(Net(), backend="aot_eager")
    counts = torch.rand(8, 6)
    counts[7] = 0
    batch = (counts, torch.randint(3, (8,)))
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
