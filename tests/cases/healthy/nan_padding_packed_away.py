"""Padding is NaN, and packing leaves it out."""

import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

EXPECTED = None


def loss_fn(model, batch):
    packed = pack_padded_sequence(batch["x"], batch["lengths"], batch_first=True, enforce_sorted=False)
    return model(packed)[1][0].square().mean()


def build():
    torch.manual_seed(0)
    model = nn.LSTM(3, 4)
    batch = {"x": torch.randn(6, 5, 3), "lengths": torch.tensor([5, 2, 4, 5, 3, 1])}
    batch["x"][torch.arange(5) >= batch["lengths"][:, None]] = float("nan")
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
