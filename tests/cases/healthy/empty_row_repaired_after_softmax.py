"""A fully masked row makes softmax NaN in both passes, and masked_fill removes it on the way
forward and on the way back."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = None


class Attend(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(6, 18)
        self.head = nn.Linear(6, 1)

    def forward(self, x, mask):
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        scores = q @ k.mT / 6**0.5
        weights = scores.masked_fill(mask, float("-inf")).softmax(-1)
        weights = weights.masked_fill(mask, 0.0)
        return self.head(weights @ v).squeeze(-1)


def loss_fn(model, batch):
    return F.mse_loss(model(batch["x"], batch["mask"]), batch["y"])


def build():
    torch.manual_seed(0)
    model = Attend()
    padding = torch.arange(5) >= torch.tensor([5, 3, 2, 4, 0, 1, 5, 3])[:, None, None]
    mask = padding
    batch = {"x": torch.randn(8, 5, 6), "mask": mask, "y": torch.randn(8, 5)}
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
