"""A second classification head had no labelled sample in the batch, so its averaged loss was
NaN."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "forward", "op": ["cross_entropy", "nll_loss"], "samples": None}


def loss_fn(model, batch):
    coarse, fine = model(batch["x"]).split([3, 5], dim=-1)
    coarse_loss = F.cross_entropy(coarse, batch["coarse"])
    fine_loss = F.cross_entropy(fine, batch["fine"], ignore_index=-100)  # culprit
    return coarse_loss + 0.5 * fine_loss


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 8))
    batch = {"x": torch.randn(8, 6), "coarse": torch.randint(3, (8,)), "fine": torch.full((8,), -100)}
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
