"""A buffer holds a distance penalty and a causal mask in one, and left padding empties a row."""

import torch
from torch import nn

EXPECTED = {"phase": "forward", "op": ["softmax"], "samples": [1]}


class Attend(nn.Module):
    def __init__(self):
        super().__init__()
        self.query = nn.Linear(4, 4)
        gaps = torch.arange(5.0)[None] - torch.arange(5.0)[:, None]
        self.register_buffer("bias", gaps.masked_fill(gaps > 0, float("-inf")))

    def forward(self, x, padding):
        scores = (self.query(x) @ x.mT + self.bias).masked_fill(padding[:, None], float("-inf"))
        weights = scores.softmax(-1)  # culprit
        return weights @ x


def loss_fn(model, batch):
    return model(*batch).square().mean()


def build():
    torch.manual_seed(0)
    model = Attend()
    batch = (torch.randn(8, 5, 4), torch.zeros(8, 5, dtype=torch.bool))
    batch[1][1, 0] = True
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
