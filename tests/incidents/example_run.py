"""The run that made the incidents in example/. They stand for users' old folders: never make them again.

For a new format version, add a folder beside it by calling `record`, with this file under a relative path.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import nn

import surefoot


class Words(NamedTuple):
    counts: torch.Tensor
    titles: list[str]


def build(dtype=torch.float32):
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Dropout(0.25), nn.Linear(3, 1)).to(dtype)
    return model, torch.optim.Adam(model.parameters(), lr=0.01)


def loss_fn(model, batch):
    counts = batch["words"].counts
    shares = counts / counts.sum(dim=1, keepdim=True)
    return (model(shares).squeeze(1) - torch.from_numpy(batch["rating"])).square().mean()


def record(directory):
    """Save an empty document that divides by zero, and then a float16 update in which Adam's eps is lost."""
    torch.manual_seed(0)
    for dtype, steps in ((torch.float32, 4), (torch.float16, 1)):
        with surefoot.Guard(*build(dtype), on_fault="skip", directory=directory) as guard:
            for step in range(steps):
                words = Words(torch.randint(1, 9, (6, 4)).to(dtype), [f"document {n}" for n in range(6)])
                words.counts[:, 0] = 0  # a word that never occurs has a gradient of zero
                if step == 3:
                    words.counts[2] = 0
                guard.step({"words": words, "rating": np.linspace(0, 1, 6, dtype=np.float32)}, loss_fn)
