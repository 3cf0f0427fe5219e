"""Missing depths are stored as NaN and correctly dropped, but one sample holds a depth of zero
whose logarithm ruins the loss."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "forward", "op": ["log"], "samples": [4]}


def loss_fn(model, batch):
    known = ~batch["depth"].isnan()
    predicted = model(batch["x"])[known]
    measured = batch["depth"][known]
    target = measured.log()  # culprit
    return F.mse_loss(predicted, target)


def build():
    torch.manual_seed(0)
    model = nn.Linear(6, 10)
    depth = torch.rand(8, 10) + 0.5
    depth[[0, 1, 6], 3] = float("nan")
    depth[4, 7] = 0
    return (
        model,
        torch.optim.SGD(model.parameters(), lr=0.01),
        {"x": torch.randn(8, 6), "depth": depth},
        loss_fn,
    )
