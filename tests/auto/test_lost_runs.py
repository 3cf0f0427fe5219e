"""One lost run does not end a script."""

import io
import math
import sys
import types
from pathlib import Path

import pytest
import torch
from torch import nn

import surefoot
from surefoot._guard import lost_run
from tests.auto.test_run import RUN, python, write


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(minutes=0)
    monkeypatch.setattr(lost_run, "time", types.SimpleNamespace(monotonic=lambda: 60 * clock.minutes))
    return clock


class Trial:
    def __init__(self):
        self.model, self.passes = nn.Linear(4, 1), io.StringIO()  # unlike a list, a replay cannot undo it
        self.model.register_forward_hook(lambda *_: print(file=self.passes))
        self.optimizer = torch.optim.SGD(self.model.parameters())

    def train(self, steps, factor=1.0):
        for x in torch.randn(steps, 8, 4):
            self.optimizer.zero_grad()
            self.model(x * factor).square().mean().backward()
            self.optimizer.step()
        return self


def test_a_lost_run_is_reported_once_and_then_skipped_without_replays(auto, caplog):
    session = auto()
    trial = Trial().train(11, math.nan)
    assert "The run is lost" in caplog.messages[-1]
    before = len(caplog.messages), trial.passes.tell() + 200, len(surefoot.load_incidents("incidents"))
    trial.train(200, math.nan)
    assert (len(caplog.messages), trial.passes.tell(), len(surefoot.load_incidents("incidents"))) == before
    assert "211 skipped, the run is lost" in str(session)
    assert surefoot.all_finite(trial.model)


def test_a_lost_run_that_gets_good_data_trains_again(auto):
    session = auto()
    trial = Trial().train(30, math.nan)
    before = trial.model.weight.clone()
    trial.train(12)
    assert not torch.equal(trial.model.weight, before)
    assert "lost" not in str(session)


def test_a_sweep_gets_past_a_trial_that_diverges(auto):
    session, trials = auto(), []
    for lr in (100, 0.1):
        trials.append(trial := Trial())
        trial.optimizer.param_groups[0]["lr"] = lr
        trial.train(60)
    assert "1 run lost" in str(session)
    assert trials[1].model.weight.abs().max() < 1e-3


@pytest.mark.parametrize("options", [{"on_fault": "stop"}, {"max_consecutive_skips": 10}, {"max_skip_share": 0.25}])
def test_it_stops_where_the_user_has_asked_for_that(auto, options):
    auto(**options)
    with pytest.raises(surefoot.TrainingDiverged):
        Trial().train(30, math.nan)


def test_the_only_run_is_stopped_after_30_minutes_without_an_update(auto, clock):
    auto()
    trial = Trial().train(20, math.nan)
    clock.minutes = 29
    trial.train(5, math.nan)
    clock.minutes = 30
    with pytest.raises(surefoot.TrainingDiverged, match="No update has been made for 30 minutes"):
        trial.train(1, math.nan)


@pytest.mark.parametrize("sign", ["earlier run", "optuna"])
def test_what_may_be_a_trial_of_a_sweep_is_never_stopped(auto, clock, monkeypatch, sign):
    session = auto()
    if sign == "earlier run":
        Trial().train(2)
    else:
        monkeypatch.setitem(sys.modules, sign, types.ModuleType(sign))
    trial = Trial().train(20, math.nan)
    clock.minutes = 600
    trial.train(5, math.nan)
    assert "25 skipped" in str(session)


SCRIPT = """
import multiprocessing, sys, torch

def train(steps, factor):
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(steps):
        model(torch.ones(4) * factor).backward()
        optimizer.step()

def in_child(*arguments):
    child = multiprocessing.get_context("fork").Process(target=train, args=arguments)
    child.start(), child.join()

nan, results = float("nan"), open("results.txt", "w")
results.write("never flushed")
print("printed")
"""


@pytest.mark.parametrize(
    ("lines", "code"),
    [
        ("train(3, nan)", 3),
        ("train(20, nan); train(2, nan); sys.exit(0)", 3),
        ("train(20, nan); train(2, 1)", 0),
        ("train(20, nan); sys.exit(5)", 5),
        ("train(3, nan); exit(4)", 4),
        ("train(20, nan); 1 / 0", 1),
        ("in_child(20, nan)", 3),
        ("train(20, nan); in_child(2, 1)", 0),
    ],
)
def test_the_exit_code_is_3_if_the_script_succeeds_and_nothing_was_trained(lines, code):
    write("train.py", SCRIPT + lines)
    done = python(*RUN, "train.py")
    assert done.returncode == code, done.stderr
    assert ("nothing was trained" in done.stderr) == (code == 3)
    assert (done.stdout, Path("results.txt").read_text()) == ("printed\n", "never flushed")
