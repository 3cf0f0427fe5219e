"""The batch is a list of records of unequal length, and one is empty."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "forward", "op": ["mean"], "samples": [4]}


def loss_fn(model, batch):
    pooled = [model(record["tokens"]).mean(0) for record in batch]  # culprit
    return F.cross_entropy(torch.stack(pooled), torch.tensor([record["label"] for record in batch]))


def build():
    torch.manual_seed(0)
    model = nn.Embedding(20, 3)
    batch = [{"tokens": torch.randint(20, (n,)), "label": n % 3} for n in (3, 5, 2, 6, 0, 4)]
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
