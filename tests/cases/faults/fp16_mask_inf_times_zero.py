"""After switching to half precision the large masking constant became -inf, and multiplying it by
zero spoiled every kept position."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "forward", "op": ["mul", "_to_copy", "half"], "samples": None}


class Pool(nn.Module):
    def __init__(self):
        super().__init__()
        self.score = nn.Linear(6, 1)
        self.head = nn.Linear(6, 2)

    def forward(self, x, keep):
        scores = self.score(x).squeeze(-1)
        dropped = 1 - keep
        bias = dropped * torch.tensor([-1e9]).half()  # culprit
        weights = (scores + bias).softmax(-1)
        return self.head((weights[..., None] * x).sum(1)).float()


def loss_fn(model, batch):
    return F.cross_entropy(model(batch["x"], batch["keep"]), batch["y"])


def build():
    torch.manual_seed(0)
    model = Pool().half()
    keep = torch.arange(5) < torch.randint(1, 6, (8, 1))
    batch = {"x": torch.randn(8, 5, 6).half(), "keep": keep.half(), "y": torch.randint(2, (8,))}
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
