"""A text made only of unknown words pooled to a zero vector, and scaling it to unit length gave
NaN."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "forward", "op": ["div"], "samples": [5]}


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(30, 8, padding_idx=0)
        self.head = nn.Linear(8, 3)

    def forward(self, ids):
        pooled = self.embed(ids).sum(1)
        length = pooled.norm(dim=-1, keepdim=True)
        unit = pooled / length  # culprit
        return self.head(unit * 4)


def loss_fn(model, batch):
    return F.cross_entropy(model(batch["ids"]), batch["label"])


def build():
    torch.manual_seed(0)
    model = Encoder()
    ids = torch.randint(1, 30, (10, 5))
    ids[5] = 0
    batch = {"ids": ids, "label": torch.randint(3, (10,))}
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
