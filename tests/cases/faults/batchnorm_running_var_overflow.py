"""Training loss looked normal but validation was ruined: one outlier overflowed BatchNorm's running
variance."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "forward", "op": ["batch_norm"], "samples": [9]}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.inp = nn.Linear(6, 8)
        self.norm = nn.BatchNorm1d(8)
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        h = self.inp(x)
        h = self.norm(h)  # culprit
        return self.head(h.relu()).float()


def loss_fn(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def build():
    torch.manual_seed(0)
    model = Net().half()
    x = torch.randn(12, 6)
    x[9] = 9000
    return model, torch.optim.SGD(model.parameters(), lr=0.01), (x.half(), torch.randint(3, (12,))), loss_fn
