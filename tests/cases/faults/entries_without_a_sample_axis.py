"""Beside its samples the batch holds per-feature statistics, class weights and a number."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "forward", "op": ["log"], "samples": [2]}


def loss_fn(model, batch):
    features = batch["x"].log()  # culprit
    logits = model((features - batch["mean"]) / batch["std"]) / batch["temperature"]
    return F.cross_entropy(logits, batch["y"], weight=batch["weight"])


def build():
    torch.manual_seed(0)
    model = nn.Linear(6, 3)
    batch = {"mean": torch.zeros(6), "std": torch.ones(6), "weight": torch.rand(3), "temperature": 2.0}
    batch |= {"x": torch.rand(8, 6), "y": torch.randint(3, (8,))}
    batch["x"][2, 5] = 0
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
