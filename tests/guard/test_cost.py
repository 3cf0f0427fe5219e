"""What a healthy step costs in calls, which unlike time does not depend on the machine."""

import math
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

import surefoot
from benchmarks import workloads

PACKAGE = str(Path(surefoot.__file__).parent)


def calls_per_step(step, *, warm_up=200, steps=122):
    """Return the mean number of surefoot's frames. The steps include two that sample the layers."""
    count = 0

    def note(frame, event, _):
        nonlocal count
        count += event == "call" and frame.f_code.co_filename.startswith(PACKAGE)

    for _ in range(warm_up):
        step()
    sys.setprofile(note)
    try:
        for _ in range(steps):
            step()
    finally:
        sys.setprofile(None)
    return count / steps


def with_statistics(layers):
    work = workloads.mlp(width=4)
    blocks = [nn.Sequential(nn.Linear(10, 10), nn.BatchNorm1d(10)) for _ in range(layers)]
    model = nn.Sequential(work.model, *blocks)
    return work._replace(model=model, optimizer=torch.optim.AdamW(model.parameters(), lr=0, foreach=True))


def guarded(work):
    return surefoot.Guard(work.model, work.optimizer, on_fault="skip", directory=None)


@pytest.mark.parametrize("build", [workloads.mlp, workloads.host_bound_gpt2])
def test_a_step_makes_at_most_200_calls(build):
    with guarded(work := build()):
        assert calls_per_step(work.step) <= 200


def test_the_count_does_not_grow_with_the_parameters_modules_or_buffers():
    counts = []
    for layers in (1, 60):
        with guarded(work := with_statistics(layers)):
            counts.append(calls_per_step(work.step))
    assert counts[1] <= min(counts[0] + 3, 200)


def test_another_model_that_trains_is_soon_left_alone():
    other = with_statistics(20)
    with guarded(work := workloads.mlp()) as guard:
        work.step()
        assert calls_per_step(other.step, warm_up=60, steps=5) <= 30
        alone = calls_per_step(work.step)
        assert calls_per_step(lambda: (work.step(), other.step())) <= alone + 45

        work.batch[0][3, 0] = math.nan
        work.step()
        assert guard.incidents[-1].diagnosis.samples == [3]


def test_another_model_that_only_predicts_costs_two_calls():
    other = with_statistics(20)
    with guarded(work := workloads.mlp()):
        work.step()
        with torch.no_grad():
            assert calls_per_step(lambda: other.model(other.batch[0]), warm_up=110, steps=5) == 2


def write_through_data(model):
    model[0].weight.grad.data[0, 0] = math.nan


def replace_a_gradient(model):
    model[2].bias.grad = torch.full_like(model[2].bias, math.inf)


@pytest.mark.parametrize("where", ["loop", "hook", "global hook", "kept gradient"])
@pytest.mark.parametrize("spoil", [write_through_data, replace_a_gradient])
def test_the_clipping_norm_stands_in_for_the_gradients_only_while_nothing_touches_them(spoil, where):
    work, is_due = workloads.mlp(), []

    def hook(*_):
        if is_due:
            spoil(work.model)

    with guarded(work) as guard:
        for _ in range(20):
            work.step()
        register = {"hook": work.optimizer.register_step_pre_hook, "global hook": register_optimizer_step_pre_hook}
        with register[where](hook) if where in register else nullcontext():
            work.optimizer.zero_grad()
            work.loss_fn(work.model, work.batch).backward()
            kept = work.model[0].bias.grad.data
            work.clip()
            is_due.append(True)
            if where == "kept gradient":
                kept.fill_(math.nan)
            elif where == "loop":
                hook()
            work.optimizer.step()
    assert (guard.counts["skips"], surefoot.all_finite(work.model)) == (1, True)


@pytest.mark.parametrize("through", ["numpy", "thread"])
def test_a_write_after_clipping_that_no_function_mode_sees(through):
    with guarded(work := workloads.mlp()) as guard, ThreadPoolExecutor(1) as pool:
        for factor in [1.0] * 9 + [math.nan]:
            work.optimizer.zero_grad()
            work.loss_fn(work.model, work.batch).backward()
            gradient = work.model[0].bias.grad
            array = gradient.numpy() if through == "numpy" else None
            work.clip()
            if through == "numpy":
                array *= factor
            elif math.isnan(factor):
                pool.submit(gradient.mul_, factor).result()
            work.optimizer.step()
    assert (guard.counts["skips"], surefoot.all_finite(work.model)) == (1, True)


@pytest.mark.parametrize("order", ["critic after", "encoder before"])
def test_a_model_that_trains_apart_and_also_in_the_guarded_step_is_still_recorded(order):
    ours, other = nn.Linear(4, 4), nn.Linear(4, 4)
    optimizer = torch.optim.SGD(ours.parameters(), lr=0.01)
    both = nn.Sequential(ours, other) if order == "critic after" else nn.Sequential(other, ours)
    batches = torch.randn(6, 8, 4)
    batches[4, 5, 0] = math.nan
    with surefoot.Guard(ours, optimizer, on_fault="skip", directory=None) as guard:
        for x in batches:
            with torch.no_grad():
                made = ours(torch.randn(8, 4))
            other(made).mean().backward()
            optimizer.zero_grad()
            nn.functional.binary_cross_entropy(both[1](both[0](x)).sigmoid(), torch.ones(8, 4)).backward()
            optimizer.step()
    assert [incident.diagnosis.samples for incident in guard.incidents] == [[5]]
