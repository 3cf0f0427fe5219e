"""What a healthy step would read from an accelerator, counted on CPU tensors."""

import math
from functools import partial

import pytest
import torch
from torch import nn

from surefoot import Guard, all_finite
from tests.accelerator import counted_syncs

ADAMW = partial(torch.optim.AdamW, lr=1e-4)


def syncs_of_a_step(make_optimizer=ADAMW, *, scale=None, accumulate=1, mask_size=0):
    torch.manual_seed(0)
    model = nn.Sequential(*(layer for _ in range(10) for layer in (nn.Linear(8, 8), nn.BatchNorm1d(8))))
    model.register_buffer("mask", torch.full((mask_size, mask_size), -math.inf).triu(1))
    optimizer = make_optimizer(model.parameters())
    scaler = torch.amp.GradScaler("cpu", init_scale=scale or 1, enabled=bool(scale))
    options = {"scaler": scaler, "on_fault": "skip", "directory": None}
    with counted_syncs() as syncs, Guard(model, optimizer, **options) as guard:
        for _ in range(7):
            syncs.clear()
            for index, x in enumerate(guard.watch(torch.randn(accumulate, 8, 8))):
                scaler.scale(model(x).square().mean()).backward()
                if index == accumulate - 1:
                    scaler.unscale_(optimizer)
                    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                    scaler.step(optimizer)
                    scaler.update()
                    optimizer.zero_grad()
        assert guard.counts["faults"] == 0
        return syncs.copy()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"make_optimizer": partial(ADAMW, fused=True)},
        {"accumulate": 4},
        {"mask_size": 4},
        {"mask_size": 64},
        {"scale": 2.0**16},
        {"scale": 2.0**66},
        {"scale": 2.0**66, "make_optimizer": partial(ADAMW, fused=True)},
    ],
    ids=["plain", "fused", "accumulation", "small mask", "large mask", "scaler", "huge scale", "huge scale, fused"],
)
def test_a_healthy_step_syncs_once(settings):
    syncs = syncs_of_a_step(**settings)
    assert syncs.total() == 1, syncs


def test_an_update_whose_result_must_be_scanned_syncs_twice():
    syncs = syncs_of_a_step(partial(torch.optim.RMSprop, lr=1e-4))
    assert syncs.total() == 2, syncs


def test_all_finite_syncs_once_however_large_the_values():
    with counted_syncs() as syncs:
        assert all_finite([torch.full((9,), 3e38), torch.full((5000,), 6e4, dtype=torch.float16)] * 20)
    assert syncs.total() == 1
