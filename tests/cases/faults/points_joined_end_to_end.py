"""Point clouds are joined end to end, and one has a NaN."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "input", "path": "points", "samples": [3]}


def loss_fn(model, batch):
    parts = model(batch["points"]).split(batch["counts"].tolist())
    return F.cross_entropy(torch.stack([part.mean(0) for part in parts]), batch["y"])


def build():
    torch.manual_seed(0)
    model = nn.Linear(3, 4)
    batch = {"points": torch.rand(20, 3), "counts": torch.tensor([5, 2, 6, 3, 4]), "y": torch.randint(4, (5,))}
    batch["points"][14, 0] = torch.nan
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
