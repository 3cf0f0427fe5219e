"""torch.distributions raises on a NaN mean, far from where it was made."""

import torch
from torch import nn

EXPECTED = {"phase": "forward", "op": ["div"], "samples": [4]}


def loss_fn(model, batch):
    obs, action = batch
    scaled = obs / obs.abs().amax(1, keepdim=True)  # culprit
    return -torch.distributions.Normal(model(scaled), 1.0, validate_args=True).log_prob(action).mean()


def build():
    torch.manual_seed(0)
    model = nn.Linear(6, 2)
    batch = (torch.randn(8, 6), torch.randn(8, 2))
    batch[0][4] = 0
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
