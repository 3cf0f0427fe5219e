"""A hand-written cross entropy became infinite when the model was very sure and wrong about one
outlier."""

import torch
from torch import nn

EXPECTED = {"phase": "forward", "op": ["log"], "samples": [3]}


def loss_fn(model, batch):
    x, y = batch
    probs = model(x).softmax(-1)
    picked = probs.gather(1, y[:, None]).squeeze(1)
    log_picked = torch.log(picked)  # culprit
    return -log_picked.mean()


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 4))
    x, y = torch.randn(8, 6), torch.randint(4, (8,))
    x[3] *= 5000
    y[3] = model(x)[3].argmin()
    return model, torch.optim.SGD(model.parameters(), lr=0.01), (x, y), loss_fn
