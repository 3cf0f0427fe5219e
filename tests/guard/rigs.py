"""A small real training run that tests break on purpose, and compare bit for bit."""

import math
import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from surefoot import Guard
from surefoot._tensors.layouts import local
from surefoot._tensors.trees import leaves
from tests.devices import DEVICE, to_device

FAULTS = ("input", "forward", "backward", "buffer", "infinite_gradient")


class Net(nn.Module):
    """Has statistics and dropout, so that a careless skip or replay shows."""

    #: As in a norm layer, so that a bad `level` is a fault, and is not simply put back.
    track_running_stats = True

    def __init__(self):
        super().__init__()
        self.inp = nn.Linear(6, 8)
        self.norm = nn.BatchNorm1d(8)
        self.drop = nn.Dropout(0.2)
        self.head = nn.Linear(8, 3)
        self.gain = nn.Parameter(torch.ones(2))
        self.register_buffer("level", torch.zeros(()))

    def forward(self, x, floor, level):
        self.level.mul_(0.5).add_(level.mean())
        logits = self.head(self.drop(self.norm(self.inp(x)).relu()))
        spread = (self.gain[0] - self.gain[0].detach() + floor).sqrt()  # backward culprit
        return logits.float() * self.gain[1], spread


def loss_fn(model, batch):
    batch = batch if DEVICE == "cpu" else to_device(batch, next(model.parameters()).device)
    logits, spread = model(batch["x"], batch["floor"], batch["level"])
    penalty = batch["weight"].log()  # forward culprit
    return (
        F.cross_entropy(logits, batch["y"])
        + 0.01 * (batch["share"] * spread + penalty * logits.sigmoid().mean(1)).mean()
    )


def make_batch(seed, fault=None, size=8):
    """Return a batch, with the fault, if any, in sample 2."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(size, 6, generator=generator)
    batch = {"x": x, "y": x[:, :3].argmax(1)}
    batch |= {key: torch.ones(size) for key in ("floor", "level", "weight", "share")}
    match fault:
        case "input":
            x[2, 1] = math.nan
        case "forward":
            batch["weight"][2] = 0
        case "backward":
            batch["floor"][2] = batch["share"][2] = 0
        case "infinite_gradient":
            batch["floor"][2] = 0
        case "buffer":
            batch["level"][2] = math.inf
        case _:
            assert fault is None
    return batch


def make_batches(count, faults=None):
    """`faults` maps the index of a batch to its kind of fault."""
    return [make_batch(index, (faults or {}).get(index)) for index in range(count)]


def without(batches, faults, accumulate=1):
    """Return the batches outside every window that holds a fault."""
    dropped = {index // accumulate for index in faults}
    return [batch for index, batch in enumerate(batches) if index // accumulate not in dropped]


def without_samples(batches, faults):
    """Return the batches as a loader would make them that had left out the bad rows."""
    return [
        {key: torch.cat([value[:2], value[3:]]) if value.dim() else value for key, value in batch.items()}
        if index in faults
        else batch
        for index, batch in enumerate(batches)
    ]


def seed_everything(seed=0):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


@dataclass
class Rig:
    """A hand-written loop with the usual variations."""

    make_optimizer: Any = lambda parameters: torch.optim.AdamW(parameters, lr=0.01)
    make_scheduler: Any = lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    accumulate: int = 1
    clip: str | None = None
    autocast: torch.dtype | None = None
    scale: float | None = None
    observe: bool = True
    wrap: Any = lambda model: model
    device: str = DEVICE

    def __post_init__(self):
        seed_everything()
        self.model = self.wrap(Net().to(self.device)).to(self.device)
        self.optimizer = self.make_optimizer(list(self.model.parameters()))
        self.scheduler = self.make_scheduler(self.optimizer) if self.make_scheduler else None
        self.scaler = torch.amp.GradScaler(
            self.device, init_scale=self.scale or 1.0, growth_interval=3, enabled=bool(self.scale)
        )
        self.guard = None

    def guarded(self, **options):
        options = {"on_fault": "skip", "directory": None} | options
        self.guard = Guard(self.model, self.optimizer, scheduler=self.scheduler, scaler=self.scaler, **options)
        return self

    def train(self, batches, after_step=None):
        items = enumerate(batches)
        for index, batch in self.guard.watch(items) if self.guard else items:
            self.backward(batch)
            if (index + 1) % self.accumulate == 0:
                self.update()
                if after_step:
                    after_step(index)
        return self

    def backward(self, batch):
        batch = to_device(batch, self.device)
        with torch.autocast(self.device, dtype=self.autocast, enabled=bool(self.autocast)):
            loss = loss_fn(self.model, batch) * (1 + 0.01 * (random.random() + np.random.normal()))
        if self.guard and self.observe:
            self.guard.observe(loss)
        self.scaler.scale(loss / self.accumulate).backward()

    def update(self):
        if self.clip:
            self.scaler.unscale_(self.optimizer)
            clip = nn.utils.clip_grad_norm_ if self.clip == "norm" else nn.utils.clip_grad_value_
            clip(self.model.parameters(), 0.5)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        if self.scheduler:
            self.scheduler.step()

    def state(self):
        return state_of(self.model, self.optimizer, self.scheduler, self.scaler)


def state_of(*parts):
    """Return the parts' `state_dict`s and the random generators as plain values that compare exactly."""
    states = {index: part.state_dict() for index, part in enumerate(parts) if part is not None}
    states["random"] = [torch.get_rng_state(), hash(random.getstate()[1]), np.random.get_state()]
    states["random"] += [torch.cuda.get_rng_state()] if DEVICE == "cuda" else []
    return plain(states)


def plain(tree):
    def value(leaf):
        if isinstance(leaf, torch.Tensor):
            leaf = local(leaf).to_dense()
        return leaf.tolist() if hasattr(leaf, "tolist") else leaf

    return {path: value(leaf) for path, leaf in leaves(tree) if not callable(leaf)}


def line_of(marker):
    """Return the number of the line in this file that ends with a marker."""
    with open(__file__) as file:
        return next(number for number, line in enumerate(file, 1) if line.rstrip().endswith(f"# {marker}"))
