"""Some records lack a field."""

import torch
from torch import nn

EXPECTED = {"phase": "forward", "op": ["log"], "samples": [3]}


def loss_fn(model, batch):
    return sum(model(r["x"].log()).mean() * r.get("weight", 1) for r in batch)  # culprit


def build():
    torch.manual_seed(0)
    model = nn.Linear(3, 4)
    batch = [{"x": torch.rand(n + 1, 3)} for n in range(6)]
    batch[1]["weight"] = 2.0
    batch[3]["x"][0, 0] = 0
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
