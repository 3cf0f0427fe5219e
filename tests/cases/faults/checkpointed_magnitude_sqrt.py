"""A spectral magnitude gave NaN gradients on a silent clip, inside a block that uses activation
checkpointing."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

EXPECTED = {"phase": "backward", "op": ["sqrt"], "samples": [7]}


class Spectrum(nn.Module):
    def __init__(self):
        super().__init__()
        self.filter = nn.Linear(16, 16, bias=False)

    def magnitude(self, wave):
        bins = torch.view_as_real(torch.fft.rfft(self.filter(wave)))
        power = (bins * bins).sum(-1)
        size = torch.sqrt(power)  # culprit
        return size.log1p()

    def forward(self, wave):
        return checkpoint(self.magnitude, wave, use_reentrant=False)


def loss_fn(model, batch):
    return F.mse_loss(model(batch["wave"]), batch["target"])


def build():
    torch.manual_seed(0)
    model = Spectrum()
    wave = torch.randn(10, 16)
    wave[7] = 0
    return (
        model,
        torch.optim.SGD(model.parameters(), lr=0.01),
        {"wave": wave, "target": torch.rand(10, 9)},
        loss_fn,
    )
