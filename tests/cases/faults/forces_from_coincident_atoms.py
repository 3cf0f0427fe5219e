"""Forces are the gradient of an energy, so a root at zero distance reaches the loss itself."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "forward", "op": ["sqrt"], "samples": [2]}


def loss_fn(model, batch):
    positions = batch["positions"].requires_grad_()
    gaps = positions[:, 1:] - positions[:, :1]
    distances = gaps.square().sum(-1).sqrt()  # culprit
    (forces,) = torch.autograd.grad(model(distances).sum(), positions, create_graph=True)
    return F.mse_loss(-forces, batch["forces"])


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))
    batch = {"positions": torch.randn(6, 4, 3), "forces": torch.randn(6, 4, 3)}
    batch["positions"][2, 3] = batch["positions"][2, 0]
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
