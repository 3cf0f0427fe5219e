"""The batch is a dataclass with file names beside its tensors; one depth map holds a NaN."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "input", "path": "depth", "samples": [4]}


@dataclass
class Frames:
    names: list[str]
    colour: torch.Tensor
    depth: torch.Tensor


def loss_fn(model, batch):
    return F.mse_loss(model(batch.colour), batch.depth)


def build():
    torch.manual_seed(0)
    model = nn.Linear(6, 2)
    batch = Frames([f"{i}.png" for i in range(8)], torch.randn(8, 6), torch.rand(8, 2))
    batch.depth[4, 1] = float("nan")
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
