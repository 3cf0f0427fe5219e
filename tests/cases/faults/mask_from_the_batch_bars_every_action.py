"""An additive mask in the batch is deliberate, but for one state it bars every action."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "forward", "op": ["log_softmax"], "samples": [3]}


def loss_fn(model, batch):
    logits = model(batch["obs"]) + batch["bias"]
    log_probs = logits.log_softmax(-1)  # culprit
    return F.nll_loss(log_probs, batch["action"])


def build():
    torch.manual_seed(0)
    model = nn.Linear(6, 4)
    bias = torch.zeros(8, 4)
    bias[:, 3] = bias[3] = float("-inf")
    batch = {"obs": torch.randn(8, 6), "bias": bias, "action": torch.randint(3, (8,))}
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
