"""CTC loss was infinite because one clip had fewer frames than its transcript has symbols."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "forward", "op": ["ctc_loss"], "samples": [3]}


def loss_fn(model, batch):
    log_probs = model(batch["audio"]).log_softmax(-1).transpose(0, 1)
    lengths = batch["frames"], batch["symbols"]
    losses = F.ctc_loss(log_probs, batch["text"], *lengths, reduction="none")  # culprit
    return (losses / batch["symbols"]).mean()


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 16), nn.ReLU(), nn.Linear(16, 7))
    frames = torch.full((8,), 12)
    frames[3] = 2
    batch = {
        "audio": torch.randn(8, 12, 5),
        "text": torch.randint(1, 7, (8, 4)),
        "frames": frames,
        "symbols": torch.full((8,), 4),
    }
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
