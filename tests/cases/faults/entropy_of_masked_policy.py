"""The entropy bonus was NaN for states with forbidden actions, while the policy term using the same
-inf logits was fine."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "forward", "op": ["mul"], "samples": [2, 6]}


def loss_fn(model, batch):
    logits = model(batch["obs"]).masked_fill(batch["forbidden"], float("-inf"))
    log_probs = logits.log_softmax(-1)
    policy_loss = F.nll_loss(log_probs, batch["action"])
    probs = log_probs.exp()
    terms = probs * log_probs  # culprit
    return policy_loss + 0.01 * terms.sum(-1).mean()


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 5))
    forbidden = torch.zeros(8, 5, dtype=torch.bool)
    forbidden[[2, 6], 4] = True
    batch = {"obs": torch.randn(8, 6), "forbidden": forbidden, "action": torch.randint(4, (8,))}
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
