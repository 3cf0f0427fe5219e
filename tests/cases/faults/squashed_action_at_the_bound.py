"""A stored action is exactly 1, where atanh is infinite."""

import torch
from torch import nn

EXPECTED = {"phase": "forward", "op": ["atanh"], "samples": [0]}


def loss_fn(model, batch):
    raw = torch.atanh(batch["action"])  # culprit
    return -torch.distributions.Normal(model(batch["obs"]), 1.0).log_prob(raw).mean()


def build():
    torch.manual_seed(0)
    model = nn.Linear(6, 2)
    batch = {"obs": torch.randn(8, 6), "action": torch.rand(8, 2)}
    batch["action"][0, 1] = 1
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
