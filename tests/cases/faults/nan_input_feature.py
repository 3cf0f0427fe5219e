"""Two rows of a table had a missing numeric value. BatchNorm then spread the NaN to every
sample."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "input", "path": "features", "samples": [2, 11]}


def loss_fn(model, batch):
    return F.cross_entropy(model(batch["features"]), batch["label"])


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 3))
    features = torch.randn(16, 6)
    features[[2, 11], 4] = float("nan")
    batch = {"features": features, "label": torch.randint(3, (16,))}
    return model, torch.optim.Adam(model.parameters(), lr=1e-3), batch, loss_fn
