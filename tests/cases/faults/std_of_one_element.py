"""Advantages were standardised per episode, and an episode with a single step has no sample
standard deviation."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "forward", "op": ["std"], "samples": [7]}


def loss_fn(model, batch):
    log_probs = F.logsigmoid(model(batch["obs"]).squeeze(-1))
    terms = []
    for log_prob, returns, steps in zip(log_probs, batch["returns"], batch["steps"].tolist(), strict=False):
        centred = returns[:steps] - returns[:steps].mean()
        spread = centred.std()  # culprit
        terms.append(-(log_prob[:steps] * centred / (spread + 1e-8)).mean())
    return torch.stack(terms).mean()


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    steps = torch.tensor([6, 4, 5, 3, 6, 2, 4, 1, 5])
    batch = {"obs": torch.randn(9, 6, 4), "returns": torch.randn(9, 6), "steps": steps}
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
