"""One of three images of different sizes has a NaN pixel."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "input", "path": "images.1", "samples": [1]}


def loss_fn(model, batch):
    pooled = torch.stack([image.mean((1, 2)) for image in batch["images"]])
    return F.cross_entropy(model(pooled), batch["labels"])


def build():
    torch.manual_seed(0)
    model = nn.Linear(3, 2)
    batch = {"images": [torch.rand(3, 4 + i, 5) for i in range(3)], "labels": torch.tensor([0, 1, 0])}
    batch["images"][1][2, 0, 0] = float("nan")
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
