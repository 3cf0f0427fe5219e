"""The batch is an object whose attributes are containers."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "input", "path": "inputs.x", "samples": [2]}


class Batch:
    def __init__(self, inputs, labels):
        self.inputs, self.labels = inputs, labels


def loss_fn(model, batch):
    return F.cross_entropy(model(batch.inputs["x"]), torch.tensor(batch.labels))


def build():
    torch.manual_seed(0)
    model = nn.Linear(3, 2)
    batch = Batch({"x": torch.rand(8, 3)}, [0, 1] * 4)
    batch.inputs["x"][2, 0] = torch.nan
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
