"""Causal attention fills future positions with -inf on every step."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = None


class Attend(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(6, 18)
        self.head = nn.Linear(6, 1)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        scores = q @ k.mT / 6**0.5
        future = torch.ones(5, 5, dtype=torch.bool).triu(1)
        weights = scores.masked_fill(future, float("-inf")).softmax(-1)
        return self.head(weights @ v).squeeze(-1)


def loss_fn(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def build():
    torch.manual_seed(0)
    model = Attend()
    return (
        model,
        torch.optim.SGD(model.parameters(), lr=0.01),
        (torch.randn(8, 5, 6), torch.randn(8, 5)),
        loss_fn,
    )
