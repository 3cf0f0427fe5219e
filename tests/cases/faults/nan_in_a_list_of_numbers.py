"""Sample weights come as a list of Python numbers, and one is NaN."""

import torch
from torch import nn

EXPECTED = {"phase": "input", "path": "weights.3", "samples": [3]}


def loss_fn(model, batch):
    return (model(batch["x"]).squeeze(1) * torch.tensor(batch["weights"])).mean()


def build():
    torch.manual_seed(0)
    model = nn.Linear(6, 1)
    batch = {"x": torch.randn(6, 6), "weights": [1, 0.5, 2.0, float("nan"), 1, 1]}
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
