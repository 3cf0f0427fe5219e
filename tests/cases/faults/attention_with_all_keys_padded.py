"""MultiheadAttention gives NaN for a sequence that is all padding."""

import torch
from torch import nn

EXPECTED = {"phase": "forward", "op": ["softmax"], "samples": [2], "module": "attention"}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(8, 2, dropout=0.1, batch_first=True)

    def forward(self, x, padding):
        out, _ = self.attention(x, x, x, key_padding_mask=padding)  # culprit
        return out


def loss_fn(model, batch):
    return model(*batch).square().mean()


def build():
    torch.manual_seed(0)
    model = Net()
    batch = (torch.randn(6, 5, 8), torch.arange(5) >= torch.tensor([5, 3, 0, 2, 4, 1])[:, None])
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
