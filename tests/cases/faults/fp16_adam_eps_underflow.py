"""Loss and gradients were finite, yet a half-precision embedding was NaN after Adam's first
step."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "optimizer", "tensor": "embed.weight", "samples": None}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.inp = nn.Linear(4, 8)
        self.embed = nn.Embedding(50, 8).half()
        self.head = nn.Linear(8, 3)

    def forward(self, x, ids):
        return self.head(self.inp(x) + self.embed(ids).float())


def loss_fn(model, batch):
    return F.cross_entropy(model(batch["x"], batch["ids"]), batch["y"])


def build():
    torch.manual_seed(0)
    model = Net()
    batch = {"x": torch.randn(8, 4), "ids": torch.randint(50, (8,)), "y": torch.randint(3, (8,))}
    return model, torch.optim.Adam(model.parameters(), lr=1e-3), batch, loss_fn
