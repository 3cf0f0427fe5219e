"""The hidden state kept from the last step is NaN."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "parameter", "tensor": "hidden", "samples": None}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(6, 4)
        self.hidden = torch.zeros(8, 4)

    def forward(self, x):
        hidden = self.cell(x, self.hidden)
        self.hidden = hidden.detach()
        return hidden


def loss_fn(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def build():
    torch.manual_seed(0)
    model = Net()
    model.hidden[2] = float("nan")
    batch = (torch.randn(8, 6), torch.randn(8, 4))
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
