"""One sensor inside a nested observation delivered NaN. The -inf action mask in the same batch is
deliberate."""

import torch
from torch import nn
from torch.nn import functional as F

EXPECTED = {"phase": "input", "path": "obs.lidar", "samples": [8]}


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(9, 16), nn.Tanh(), nn.Linear(16, 4))

    def forward(self, obs, action_bias):
        return self.body(torch.cat([obs["pose"], obs["lidar"]], dim=-1)) + action_bias


def loss_fn(model, batch):
    return F.cross_entropy(model(batch["obs"], batch["action_bias"]), batch["action"])


def build():
    torch.manual_seed(0)
    model = Policy()
    action_bias = torch.zeros(12, 4)
    action_bias[[1, 3], 3] = float("-inf")
    lidar = torch.rand(12, 6)
    lidar[8, 2] = float("nan")
    batch = {
        "action_bias": action_bias,
        "episode": [f"run-{i}" for i in range(12)],
        "obs": {"pose": torch.randn(12, 3), "lidar": lidar},
        "action": torch.randint(3, (12,)),
    }
    return model, torch.optim.SGD(model.parameters(), lr=0.01), batch, loss_fn
