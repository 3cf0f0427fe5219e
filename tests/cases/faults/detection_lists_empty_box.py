"""Detection-style batch: lists of differently sized items. One box has no width."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "forward", "op": ["log"], "samples": [3]}


def loss_fn(model, batch):
    losses = []
    for image, target in zip(*batch, strict=False):
        sizes = target["boxes"][:, 2:] - target["boxes"][:, :2]
        wanted = sizes.log()  # culprit
        losses.append(F.mse_loss(model(image.mean((1, 2))).expand_as(wanted), wanted))
    return torch.stack(losses).mean()


def build():
    torch.manual_seed(0)
    model = nn.Linear(3, 2)
    images = [torch.rand(3, 5 + i, 6) for i in range(8)]
    corners = [torch.rand(1 + i % 3, 2) for i in range(8)]
    targets = [{"boxes": torch.cat([c, c + 0.5], dim=1)} for c in corners]
    targets[3]["boxes"][0, 2] = targets[3]["boxes"][0, 0]
    batch = (images, targets)
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
