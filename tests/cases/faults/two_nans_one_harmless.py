"""Two targets share one tensor. The NaN in the first is masked out; the one in the second is not."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "forward", "op": ["sqrt"], "samples": [5]}


def loss_fn(model, batch):
    rate = batch["clicks"] / batch["views"]
    spread = batch["variance"].sqrt()  # culprit
    targets = torch.stack([rate, spread], dim=1)
    known = torch.stack([batch["views"] > 0, torch.ones_like(rate, dtype=torch.bool)], dim=1)
    return F.mse_loss(model(batch["x"])[known], targets[known])


def build():
    torch.manual_seed(0)
    model = nn.Linear(6, 2)
    views, variance = torch.full((8,), 10.0), torch.rand(8)
    views[1], variance[5] = 0, -1e-7
    batch = {"x": torch.randn(8, 6), "clicks": views * 0.3, "views": views, "variance": variance}
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
