"""Every reward is the same, so standardising them over the batch is 0 / 0."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "forward", "op": ["div"], "samples": None}


def loss_fn(model, batch):
    obs, reward = batch
    advantage = (reward - reward.mean()) / reward.std()  # culprit
    return -(F.logsigmoid(model(obs)).squeeze(1) * advantage).mean()


def build():
    torch.manual_seed(0)
    model = nn.Linear(4, 1)
    batch = (torch.randn(8, 4), torch.ones(8))
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
