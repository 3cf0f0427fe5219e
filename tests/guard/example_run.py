"""The run that made example/, which stands for users' old checkpoints and snapshots: never make it again.

For a new format version, add a folder beside it by calling `record`.
"""

import json
import math
from pathlib import Path

import torch
from torch import nn

import surefoot


def build(folder):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 10, gamma=0.5)
    snapshots = {"snapshot_every": 6, "snapshot_directory": Path(folder, "snapshots"), "max_snapshot_bytes": 40_000}
    policy = {"on_fault": "rollback", "rewarm_steps": 20, "replays": 0, "directory": None}
    return model, optimizer, surefoot.Guard(model, optimizer, scheduler=scheduler, **policy, **snapshots)


def loss_fn(model, x):
    return (model(x) - x[:, :1]).square().mean()


def record(folder):
    """Skip step 3, roll back at steps 25 and 28, and save the state in the middle of the warm-up that follows."""
    model, _, guard = build(folder)
    for step in range(32):
        if step in (25, 28):
            model[0].bias.data.fill_(math.nan)
        guard.step(torch.randn(8, 2) * (math.inf if step == 3 else 1), loss_fn)
    Path(folder, "state.json").write_text(json.dumps(guard.state_dict()))
