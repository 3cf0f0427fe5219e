"""The targets of a CTC loss are joined end to end, and one is too long."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "forward", "op": ["ctc_loss"], "samples": [2]}


def loss_fn(model, batch):
    log_probs = model(batch["audio"]).log_softmax(-1).transpose(0, 1)
    return F.ctc_loss(log_probs, batch["targets"], batch["frames"], batch["lengths"])  # culprit


def build():
    torch.manual_seed(0)
    model = nn.Linear(4, 6)
    lengths = torch.tensor([3, 2, 7, 4, 3, 2])
    batch = {
        "audio": torch.randn(6, 10, 4),
        "targets": torch.randint(1, 6, (21,)),
        "frames": torch.tensor([10, 9, 5, 10, 10, 8]),
        "lengths": lengths,
    }
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
