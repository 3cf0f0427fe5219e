"""One enormous but finite feature overflowed Adam's squared-gradient average. The weights stay
finite and one of them never moves again."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "optimizer", "tensor": "wide.weight", "samples": [4]}


class WideAndDeep(nn.Module):
    def __init__(self):
        super().__init__()
        self.deep = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))
        self.wide = nn.Linear(3, 1)

    def forward(self, dense, counts):
        return (self.deep(dense) + self.wide(counts)).squeeze(-1)


def loss_fn(model, batch):
    return F.l1_loss(model(batch["dense"], batch["counts"]), batch["y"])


def build():
    torch.manual_seed(0)
    model = WideAndDeep()
    counts = torch.rand(8, 3)
    counts[4, 1] = 1e24
    batch = {"dense": torch.randn(8, 4), "counts": counts, "y": torch.randn(8)}
    return model, torch.optim.Adam(model.parameters(), lr=1e-3), batch, loss_fn
