"""A snapshot of format 2 must always open whole. example/ stands for users' snapshots: never make it again."""

import shutil
from pathlib import Path

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from surefoot import Guard


def build(folder):
    """Return a model with a frozen base, its optimizer, an average of its head, extra state, and their guard."""
    model, extra = nn.Sequential(nn.Embedding(2500, 2), nn.Linear(2, 1)), nn.BatchNorm1d(2)
    model[0].requires_grad_(False).weight.copy_(torch.arange(5000).view(-1, 2) / 8)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, gamma=0.5)
    snapshots = {"snapshot_every": 3, "snapshot_directory": folder, "max_snapshot_bytes": 20_000}
    guard = Guard(
        model, optimizer, scheduler=scheduler, extra_state=[extra], on_fault="rollback", directory=None, **snapshots
    )
    return model, optimizer, AveragedModel(model[1]), extra, guard


def train(model, average, extra, guard, steps):
    for _ in range(steps):
        guard.step(torch.arange(4), lambda model, rows: model(rows).square().mean())
        average.update_parameters(model[1])
        extra(torch.randn(4, 2))


def test_the_snapshot_restores():
    shutil.copytree(Path(__file__).with_name("example"), "snapshots")
    model, optimizer, average, extra, guard = build("snapshots")
    assert guard.restore_latest() == 3
    assert model[1].weight.tolist() == [[-0.6785546541213989, 0.13007752597332]]
    assert optimizer.state[model[1].bias]["step"] == extra.num_batches_tracked == 3
    assert optimizer.param_groups[0]["lr"] == 0.005
    train(model, average, extra, guard, steps=1)
    assert average.n_averaged == 4
