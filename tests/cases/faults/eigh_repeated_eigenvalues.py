"""Gradients through an eigendecomposition were NaN for a blank sample, whose regularised covariance
has equal eigenvalues."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "backward", "op": ["linalg_eigh"], "samples": [4]}


def loss_fn(model, batch):
    points = model(batch["points"])
    covariance = points.mT @ points / points.shape[1] + 1e-3 * torch.eye(3)
    values, vectors = torch.linalg.eigh(covariance)  # culprit
    alignment = (vectors[..., -1] * batch["axis"]).sum(-1)
    return (1 - alignment * alignment).mean() + 0.1 * values.mean()


def build():
    torch.manual_seed(0)
    model = nn.Linear(3, 3, bias=False)
    points = torch.randn(8, 10, 3)
    points[4] = 0
    batch = {"points": points, "axis": F.normalize(torch.randn(8, 3), dim=-1)}
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
