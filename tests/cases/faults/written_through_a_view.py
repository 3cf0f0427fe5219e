"""One column is rescaled in place through a view, beside a column of harmless NaNs."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "forward", "op": ["div"], "samples": [6]}


def loss_fn(model, batch):
    table = batch["table"].clone()
    table[:, 0].log_()
    table[:, 2].div_(batch["area"])  # culprit
    return F.mse_loss(model(table.t()[1:].t()), batch["y"])


def build():
    torch.manual_seed(0)
    model = nn.Linear(3, 1)
    batch = {"table": torch.randn(8, 4), "area": torch.rand(8) + 1, "y": torch.randn(8, 1)}
    batch["area"][6] = 0
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
