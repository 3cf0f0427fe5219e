"""The batch is NumPy arrays, converted inside the step."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "input", "path": "reward", "samples": [3]}


def loss_fn(model, batch):
    values = model(torch.as_tensor(batch["obs"], dtype=torch.float32)).squeeze(1)
    return F.mse_loss(values, torch.tensor(batch["reward"], dtype=torch.float32))


def build():
    torch.manual_seed(0)
    model = nn.Linear(4, 1)
    batch = {"obs": torch.randn(8, 4).double().numpy(), "reward": torch.randn(8).double().numpy()}
    batch["reward"][3] = float("nan")
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
