"""A fully masked logsumexp is dropped from the loss, but its derivative is NaN."""

import torch
from torch import nn

EXPECTED = {"phase": "backward", "op": ["logsumexp"], "samples": [2]}


def loss_fn(model, batch):
    scores = model(batch["x"]) + batch["bias"]
    totals = scores.logsumexp(1)  # culprit
    return totals[totals.isfinite()].sum()


def build():
    torch.manual_seed(0)
    model = nn.Linear(6, 4)
    batch = {"x": torch.randn(8, 6), "bias": torch.zeros(8, 4)}
    batch["bias"][2] = batch["bias"][:, 0] = float("-inf")
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
