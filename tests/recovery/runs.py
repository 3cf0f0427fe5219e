"""A small regression run that tests damage, change and roll back."""

import math

import torch
from torch import nn

from surefoot import Guard
from tests.guard.rigs import plain

ROLLBACK = {"on_fault": "rollback", "on_divergence": "rollback", "snapshot_every": 20, "rewarm_steps": 0}


def mlp(width=8):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 1))


def loss_fn(model, x):
    return (model(x) - x.sum(1, keepdim=True)).square().mean()


class Run:
    """`weights[n]` is the model's state before step n. `after_update` runs after each update that was not skipped."""

    def __init__(self, model=None, optimizer=None, scheduler=None, **options):
        self.model = mlp() if model is None else model
        self.optimizer = optimizer or torch.optim.Adam(self.model.parameters(), lr=0.01)
        self.scheduler, self.weights, self.after_update = scheduler, [], lambda: None
        options = ROLLBACK | {"directory": None, "replays": 0} | options
        self.guard = Guard(self.model, self.optimizer, scheduler=scheduler, **options)
        self._generator = torch.Generator().manual_seed(0)

    def train(self, steps, scale=1.0):
        for x in self.guard.watch(torch.randn(steps, 16, 4, generator=self._generator) * scale):
            self.weights.append(plain(self.model.state_dict()))
            self.optimizer.zero_grad()
            loss = loss_fn(self.model, x)
            self.guard.observe(loss)
            loss.backward()
            self.optimizer.step()
            if not self.guard.skipped:
                if self.scheduler:
                    self.scheduler.step()
                self.after_update()
        return self

    def roll_back(self):
        """Put a NaN in the last trained parameter, take one step, and return the incident."""
        [p for p in self.optimizer.param_groups[0]["params"] if p.requires_grad][-1].data.fill_(math.nan)
        return self.train(1).guard.incidents[-1]

    def is_back_at(self, step):
        return plain(self.model.state_dict()) == self.weights[step]
