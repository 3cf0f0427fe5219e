"""A box loss is averaged over the positive anchors, and the batch has none."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "forward", "op": ["smooth_l1_loss"], "samples": None}


def loss_fn(model, batch):
    positive = batch["label"] > 0
    return F.smooth_l1_loss(model(batch["x"])[positive], batch["box"][positive])  # culprit


def build():
    torch.manual_seed(0)
    model = nn.Linear(6, 4)
    batch = {"x": torch.randn(8, 6), "box": torch.randn(8, 4), "label": torch.zeros(8)}
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
