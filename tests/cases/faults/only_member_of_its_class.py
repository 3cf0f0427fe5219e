"""A supervised contrastive loss divides by the number of positives, and one sample has none."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "forward", "op": ["div"], "samples": [6]}


def loss_fn(model, batch):
    x, y = batch
    z = F.normalize(model(x), dim=1)
    positives = (y[:, None] == y[None]).float() - torch.eye(len(y))
    log_probs = (z @ z.T).log_softmax(1)
    per_anchor = (positives * log_probs).sum(1) / positives.sum(1)  # culprit
    return -per_anchor.mean()


def build():
    torch.manual_seed(0)
    model = nn.Linear(6, 4)
    batch = (torch.randn(9, 6), torch.tensor([0, 1, 0, 1, 2, 2, 3, 0, 1]))
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
