"""One division gives NaN for padding, which is dropped, and for one real sample, which is not."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "forward", "op": ["div"], "samples": [5]}


def loss_fn(model, batch):
    rate = batch["clicks"] / batch["views"]  # culprit
    real = batch["real"]
    return F.mse_loss(model(batch["x"]).squeeze(1)[real], rate[real])


def build():
    torch.manual_seed(0)
    model = nn.Linear(6, 1)
    views = torch.full((8,), 10.0)
    views[[1, 5, 7]] = 0
    real = torch.ones(8, dtype=torch.bool)
    real[[1, 7]] = False
    batch = {"x": torch.randn(8, 6), "clicks": 0.2 * views, "views": views, "real": real}
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
