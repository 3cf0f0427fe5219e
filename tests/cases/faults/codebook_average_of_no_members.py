"""A moving average of a codebook divides by the count of a code that nothing chose."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "forward", "op": ["div"], "samples": None, "tensor": "codes"}


class Quantizer(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Linear(6, 2)
        self.register_buffer("codes", torch.tensor([[-1.0, 0], [1, 0], [90, 90]]))

    def forward(self, x):
        z = self.encode(x)
        chosen = F.one_hot(torch.cdist(z, self.codes).argmin(1), 3).float()
        loss = F.mse_loss(z, chosen @ self.codes)
        centres = chosen.T @ z.detach() / chosen.sum(0)[:, None]  # culprit
        self.codes = 0.9 * self.codes + 0.1 * centres
        return loss


def loss_fn(model, batch):
    return model(batch)


def build():
    torch.manual_seed(0)
    model = Quantizer()
    batch = torch.randn(8, 6)
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
