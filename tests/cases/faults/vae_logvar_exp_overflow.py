"""A VAE's loss went NaN when one unscaled row pushed the predicted log-variance past what exp can
represent."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "forward", "op": ["exp"], "samples": [6]}


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Linear(6, 8)
        self.decode = nn.Linear(4, 6)

    def forward(self, x):
        mu, logvar = self.encode(x).chunk(2, dim=-1)
        var = logvar.exp()  # culprit
        z = mu + torch.randn_like(mu) * (var + 1e-6).sqrt()
        kl = 0.5 * (mu * mu + var - logvar - 1).sum(-1)
        return self.decode(z), kl


def loss_fn(model, batch):
    recon, kl = model(batch)
    return F.mse_loss(recon, batch) + kl.mean()


def build():
    torch.manual_seed(0)
    model = VAE()
    x = torch.randn(12, 6)
    x[6] = 200 * model.encode.weight[4].detach().sign()
    return model, torch.optim.Adam(model.parameters(), lr=1e-3), x, loss_fn
