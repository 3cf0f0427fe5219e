"""Finite steps that are far enough out to do harm."""

import csv
from itertools import chain

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from surefoot import Guard, load_incidents
from surefoot._checks.spike_window import SpikeWindow
from surefoot._checks.trend import LossTrend
from surefoot._detect import Detector
from surefoot._records import StepMetrics
from tests.guard.rigs import plain


def regression(steps):
    x = torch.randn(steps * 8, 4, generator=torch.Generator().manual_seed(0))
    return x, x.sum(1, keepdim=True)


def train(x, y, *, criterion=F.mse_loss, accumulate=1, clip=None, epochs=1, **options):
    torch.manual_seed(0)
    model = nn.Linear(4, 1)
    optimizer = optim.Adam(model.parameters(), lr=0.003)
    guard = Guard(model, optimizer, **{"directory": None} | options) if options else None
    healthy = []
    for index, (inputs, labels) in enumerate(chain(*[DataLoader(TensorDataset(x, y), 8)] * epochs), 1):
        criterion(model(inputs), labels).backward()
        if index % accumulate == 0:
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            optimizer.zero_grad()
            healthy.append(guard and guard.healthy)
    return plain([model.state_dict(), optimizer.state_dict()]), guard, healthy


@pytest.mark.parametrize(("step", "accumulate"), [(1, 1), (30, 1), (30, 3)])
def test_a_skipped_spike_never_lands_and_its_row_is_named(step, accumulate):
    x, y = regression(36)
    y[8 * step + 5] = 1e9
    state, guard, _ = train(x, y, on_spike="skip", accumulate=accumulate)
    kept = torch.arange(len(x)) // 8 // accumulate != step // accumulate
    assert state == train(x[kept], y[kept], accumulate=accumulate)[0]
    assert [(i.kind, i.action, i.diagnosis.samples) for i in guard.incidents] == [("spike", "skip", [5])]
    assert guard.bad_samples == {8 * step + 5: 1}


def test_a_warning_saves_the_batch_and_changes_nothing():
    x, y = regression(60)
    y[85] = 1e4
    state, _, healthy = train(x, y, on_spike="warn", directory="out")
    assert state == train(x, y)[0]
    (incident,) = load_incidents("out")
    assert (incident.action, incident.diagnosis.dataset_indices) == ("warn", [85])
    assert any(path.name.startswith("batch") for path in incident.directory.iterdir())
    assert (all(healthy[:10]), healthy[10], healthy[-1]) == (True, False, True)


def test_a_loss_spike_under_a_bounded_gradient_is_left_alone():
    x, y = regression(40)
    y[200] = 1e9
    state, guard, _ = train(x, y, criterion=F.l1_loss, on_spike="skip")
    assert (state, guard.counts["skips"]) == (train(x, y, criterion=F.l1_loss)[0], 0)


def test_a_lasting_change_of_level_is_not_skipped_for_ever():
    x, y = regression(80)
    y[160:] *= 1e4
    _, guard, _ = train(x, y, on_spike="skip", replays=0)
    assert [incident.step for incident in guard.incidents if incident.action == "skip"] == [20, 21, 22]


@pytest.mark.parametrize("replays", [0, 3])
def test_spikes_that_keep_coming_from_different_rows_are_accepted(replays):
    x, y = regression(300)
    y[165::240] = 1e4
    _, guard, _ = train(x, y, on_spike="skip", replays=replays)
    acted = [incident for incident in guard.incidents if incident.action != "record"]
    assert [(each.step, each.action) for each in acted] == [(20, "skip"), (50, "skip"), (80, "skip"), (110, "warn")]
    assert "part of the data" in acted[-1].message


def test_one_row_that_spikes_in_every_epoch_is_skipped_every_time():
    x, y = regression(30)
    y[165] = 1e4
    _, guard, _ = train(x, y, epochs=8, on_spike="skip")
    assert guard.bad_samples == {165: 8}


def test_a_far_larger_spike_is_still_skipped_once_others_are_accepted():
    x, y = regression(300)
    y[165::240], y[2300] = 1e4, 1e12
    _, guard, _ = train(x, y, on_spike="skip")
    assert [incident.step for incident in guard.incidents if incident.action == "skip"] == [20, 50, 80, 287]


def test_a_gradient_is_judged_as_it_is_applied():
    x, y = regression(40)
    y[165] = 1e6
    state, guard, _ = train(x, y, clip=1.0, on_spike="skip")
    assert (state, guard.counts["skips"]) == (train(x, y, clip=1.0)[0], 0)
    assert "Clipping brought it down" in guard.incidents[0].message
    assert train(x, y, clip=1e6, on_spike="skip")[1].counts["skips"] == 1


def spikes(norms, losses):
    window, trend, detector, found = SpikeWindow(), LossTrend(), Detector(), []
    for step, (norm, loss) in enumerate(zip(norms, losses, strict=True)):
        found += [step] * bool(window.judge(metrics := StepMetrics(step, loss, norm, None), norm, trend))
        detector.update(step, loss, norm)
        trend.add(metrics, detector)
    return found


@pytest.mark.parametrize("seed", range(10))
def test_heavy_tails_are_no_spikes(seed):
    generator = np.random.default_rng(seed)
    for norms in (generator.lognormal(sigma=1.5, size=3000), 1 + generator.pareto(2, size=3000)):
        assert spikes(norms, norms**2) == []


def test_real_runs_that_went_well_have_no_harmful_spike(shared):
    checked = 0
    for name in (
        "hf_mt5_finetune",
        "hf_star_healthy",
        "llmc_gpt2_124m",
        "pythia160m_s5_start",
        "pythia410m_s4_healthy",
    ):
        with (shared / "curves" / f"{name}.csv").open() as file:
            rows = [row for row in csv.DictReader(file) if row.get("grad_norm")]
        checked += len(rows)
        assert spikes([float(row["grad_norm"]) for row in rows], [float(row["loss"]) for row in rows]) == []
    assert checked > 1000
