"""A diffusion loss divides by sigma, which is zero at step 0."""

import torch
from torch import nn

EXPECTED = {"phase": "forward", "op": ["div"], "samples": [9]}


SIGMA = torch.linspace(0, 1, 10)


def loss_fn(model, batch):
    x, t = batch
    noise, sigma = torch.randn_like(x), SIGMA[t, None]
    score = model(x + sigma * noise) / sigma  # culprit
    return (score * sigma + noise).square().mean()


def build():
    torch.manual_seed(0)
    model = nn.Linear(3, 3)
    batch = (torch.rand(16, 3), torch.randint(1, 10, (16,)))
    batch[1][9] = 0
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
