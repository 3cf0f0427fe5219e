"""A half-precision layer overflows for one sample while rows of padding, later dropped, are NaN."""

import torch
from torch import nn

EXPECTED = {"phase": "forward", "op": ["addmm"], "samples": [2], "module": ""}


def loss_fn(model, batch):
    out = model(batch["x"])  # culprit
    return out[batch["real"]].float().abs().mean()


def build():
    torch.manual_seed(0)
    model = nn.Linear(6, 4).half()
    nn.init.constant_(model.weight, 2)
    x = torch.randn(8, 6).half()
    x[0], x[2] = float("nan"), 30000
    batch = {"x": x, "real": torch.arange(8) > 0}
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
