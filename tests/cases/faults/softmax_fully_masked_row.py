"""Attention pooling gave NaN for an empty sequence. The -inf padding mask is harmless for every
other sample."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "forward", "op": ["softmax"], "samples": [4]}


class Pool(nn.Module):
    def __init__(self):
        super().__init__()
        self.score = nn.Linear(6, 1)
        self.head = nn.Linear(6, 2)

    def forward(self, x, lengths):
        padding = torch.arange(x.shape[1]) >= lengths[:, None]
        scores = self.score(x).squeeze(-1).masked_fill(padding, float("-inf"))
        weights = scores.softmax(-1)  # culprit
        return self.head((weights[..., None] * x).sum(1))


def loss_fn(model, batch):
    return F.cross_entropy(model(batch["x"], batch["lengths"]), batch["y"])


def build():
    torch.manual_seed(0)
    model = Pool()
    lengths = torch.tensor([5, 3, 2, 4, 0, 1, 5, 3])
    batch = {"x": torch.randn(8, 5, 6), "lengths": lengths, "y": torch.randint(2, (8,))}
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
