"""What a guard adds to a step of a GPT-2 on "cuda": syncs, kernels and memory. Tests and a benchmark share it."""

import gc
import math
import tempfile
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from benchmarks.workloads import gpt2
from surefoot import Guard
from tests.devices import counted_syncs, peak_bytes_of

BAD_SAMPLE = 2


class Cost(NamedTuple):
    syncs: Counter
    peak_bytes: int


class Scaled(nn.Module):
    """Gives a language model inputs through which one sample can spoil any part of the step."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens, gain, divisor, floor, weight):
        embedded = self.model.transformer.wte(tokens) * gain[:, None, None]
        shift = (embedded[:, :1, :1] * 0 + floor[:, None, None]).sqrt()  # backward culprit
        embedded = embedded / divisor[:, None, None] + shift  # forward culprit
        logits = self.model(inputs_embeds=embedded).logits[:, :-1]
        losses = nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="none")
        return (losses.view(len(tokens), -1).mean(1) * weight).mean()


@dataclass
class Training:
    """Fused AdamW with clipping, in a plain loop. `guard` holds the guard's options, and None trains without one."""

    guard: dict | None
    layers: int = 12
    width: int = 32
    batch_size: int = 8
    length: int = 32
    vocabulary: int = 256
    autocast: torch.dtype | None = torch.bfloat16
    clips: bool = True

    def __enter__(self):
        gc.collect()
        self._before, self._undo = torch.cuda.memory_allocated(), ExitStack()
        self._random = np.random.default_rng(0)
        sizes = {name: getattr(self, name) for name in ("layers", "width", "batch_size", "length", "vocabulary")}
        self.model = Scaled(gpt2(**sizes, device="cuda").model)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)
        self.scaler = torch.amp.GradScaler("cuda", init_scale=64.0, enabled=self.autocast is torch.float16)
        if self.guard is not None:
            options = {"on_fault": "skip", "directory": self._undo.enter_context(tempfile.TemporaryDirectory())}
            self.guarded = self._undo.enter_context(Guard(self.model, self.optimizer, **options | self.guard))
        return self

    def __exit__(self, *exception):
        self._undo.close()
        self.model = self.optimizer = self.guarded = None

    def batch(self, fault):
        batch = {name: np.ones(self.batch_size, np.float32) for name in ("gain", "divisor", "floor", "weight")}
        changes = {"input": ("gain", math.nan), "forward": ("divisor", 0), "backward": ("floor", 0)}
        if change := (changes | {"spike": ("weight", 1e5)}).get(fault):
            batch[change[0]][BAD_SAMPLE] = change[1]
        if fault == "weight":
            self.model.model.transformer.h[1].mlp.c_fc.weight.data.mul_(math.inf).nan_to_num_(0.0)
        batch["tokens"] = self._random.integers(self.vocabulary, size=(self.batch_size, self.length))
        return {name: torch.from_numpy(value).to("cuda", non_blocking=True) for name, value in batch.items()}

    def step(self, fault=None):
        with torch.autocast("cuda", self.autocast, enabled=bool(self.autocast)):
            loss = self.model(**self.batch(fault))
        self.scaler.scale(loss).backward()
        if self.clips:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()

    def cost(self, fault=None):
        with counted_syncs() as syncs:
            peak = peak_bytes_of(lambda: self.step(fault))
        return Cost(syncs, peak - self._before)


def costs(faults, **settings):
    """Return the cost of each step of a run, which has one step for each of `faults`, and the run's incidents."""
    with Training(**settings) as training:
        found = [training.cost(fault) for fault in faults]
        return found, training.guarded.incidents if training.guard is not None else []
