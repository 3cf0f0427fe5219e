"""fastai under `auto`. States are compared bit for bit."""

import inspect
import math
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from fastai import optimizer as optimizers
from fastai.callback.core import Callback
from fastai.callback.fp16 import MixedPrecision
from fastai.callback.mixup import MixUp
from fastai.callback.progress import ProgressCallback
from fastai.callback.schedule import fine_tune  # noqa: F401
from fastai.callback.tracker import TerminateOnNaNCallback
from fastai.callback.training import GradientAccumulation, GradientClip
from fastai.data.core import DataLoaders, TfmdDL
from fastai.data.load import DataLoader, SkipItemException
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from fastai.metrics import accuracy
from fastai.tabular.all import Categorify, Normalize, RegressionBlock, TabularDataLoaders, tabular_learner
from fastai.torch_core import TensorBase, TensorCategory, params
from torch import nn

import surefoot
from surefoot import all_finite
from tests.guard.rigs import plain, seed_everything

BAD_ROW, SIZE = 37, 16


def make_rows(bad=(), count=96):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(0))
    y = x[:, :3].argmax(1)
    x[list(bad), 1] = math.nan
    return [(TensorBase(row), TensorCategory(label)) for row, label in zip(x, y, strict=True)]


def in_batches(rows, *, without_rows=(), without_batches=()):
    parts = [[rows[at] for at in range(start, start + SIZE) if at not in without_rows] for start in range(0, 96, SIZE)]
    kept = [part for number, part in enumerate(parts) if number not in without_batches]
    return DataLoader([tuple(map(torch.stack, zip(*part, strict=True))) for part in kept], bs=None)


class OnTheCPU(MixedPrecision):
    """fastai's own is for CUDA alone."""

    name = "mixed_precision"

    def before_fit(self):
        self.learn.scaler, self.scales = torch.amp.GradScaler("cpu", **self.kwargs), []
        self.autocast = torch.autocast("cpu", dtype=torch.float16)


class Events(Callback):
    order = 100

    def __init__(self):
        self.seen = []

    def __call__(self, name):
        self.seen.append(name)


def make_learner(train, callbacks=list, first=nn.Identity, **settings):
    seed_everything()
    body = nn.Sequential(first(), nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.1))
    train = train if isinstance(train, DataLoader) else TfmdDL(train, bs=SIZE, shuffle=True, num_workers=0)
    loaders = DataLoaders(train, DataLoader(make_rows(count=32), bs=SIZE), device="cpu")
    settings = {"loss_func": CrossEntropyLossFlat(), "metrics": accuracy, "lr": 0.01} | settings
    model = nn.Sequential(body, nn.Linear(8, 3))
    learner = Learner(
        loaders, model, splitter=lambda model: [*map(params, model)], cbs=[*callbacks(), Events()], **settings
    )
    learner.logger = lambda _: None
    return learner.remove_cb(ProgressCallback)


def state_of(learner):
    optimizer = learner.opt.state_dict()["state"]
    return plain([learner.model.state_dict(), optimizer, torch.get_rng_state()])


def history_of(learner):
    return [list(row) for row in learner.recorder.values]


def incidents_of(session):
    return [each for log in session.summary.runs() for each in log.incidents if each.action != "record"]


def actions(session):
    return [(incident.step, incident.action) for incident in incidents_of(session)]


def fitted(train, epochs=2, **set_up):
    learner = make_learner(train, **set_up)
    learner.fit(epochs)
    return learner


SET_UPS = {
    "plain": {},
    "ranger": {"opt_func": optimizers.ranger},
    "torch": {"opt_func": partial(optimizers.OptimWrapper, opt=torch.optim.AdamW)},
    "clipped": {"callbacks": lambda: [GradientClip(0.5)], "opt_func": partial(optimizers.SGD, mom=0.9)},
    "accumulated": {"callbacks": lambda: [GradientAccumulation(2 * SIZE), GradientClip(0.5)]},
    "fp16": {"callbacks": lambda: [OnTheCPU(init_scale=64.0, growth_interval=5), GradientClip(0.5)]},
    "mixup": {"callbacks": lambda: [MixUp()]},
}


@pytest.mark.parametrize("set_up", SET_UPS.values(), ids=SET_UPS)
def test_a_healthy_run_equals_the_unguarded_run(set_up, caplog):
    def train():
        learner = make_learner(make_rows(), **set_up)
        learner.fine_tune(2)
        return history_of(learner), plain(learner.recorder.losses), learner.events.seen, state_of(learner)

    expected = train()
    with surefoot.auto(directory=None) as session:
        assert train() == expected
    assert len(session.summary.runs()) == 2
    assert not [record.message for record in caplog.records if record.name == "surefoot"]


@pytest.mark.parametrize("name", ["ranger", "torch", "accumulated"])
def test_after_a_skip_the_run_equals_one_that_never_saw_that_batch(name):
    window = [2, 3] if name == "accumulated" else [2]
    clean = fitted(in_batches(make_rows(), without_batches=window), **SET_UPS[name])
    expected = state_of(clean)
    with surefoot.auto(directory=None, drop_samples=False, replays=0) as session:
        learner = fitted(in_batches(make_rows([BAD_ROW])), **SET_UPS[name])
    assert actions(session) == [(2 // len(window), "skip"), (8 // len(window), "skip")]
    assert state_of(learner) == expected
    assert np.array(history_of(learner)) == pytest.approx(np.array(history_of(clean)), rel=0.05)


@pytest.mark.parametrize("name", ["torch", "clipped"])
def test_after_a_drop_the_run_equals_one_without_that_row(name):
    clean = fitted(in_batches(make_rows(), without_rows=[BAD_ROW]), **SET_UPS[name])
    expected = state_of(clean), history_of(clean), clean.events.seen
    with surefoot.auto(directory=None) as session:
        learner = fitted(in_batches(make_rows([BAD_ROW])), **SET_UPS[name])
    assert actions(session) == [(2, "drop"), (8, "drop")]
    assert (state_of(learner), history_of(learner), learner.events.seen) == expected


@pytest.mark.parametrize("name", ["accumulated", "fp16", "mixup"])
def test_a_bad_row_leaves_the_model_and_the_history_finite_and_no_other_row_is_named(name):
    set_up, epochs = SET_UPS[name], 1 if name == "mixup" else 2
    with surefoot.auto(directory=None) as session:
        learner = make_learner(make_rows([BAD_ROW]), **set_up)
        learner.recorder.train_metrics = True
        learner.metrics = [accuracy, lambda pred, _: pred.mean()]
        learner.fit_one_cycle(epochs, cbs=TerminateOnNaNCallback())
    assert all_finite([learner.model, learner.opt.state_dict()["state"], learner.recorder.losses])
    assert np.isfinite(history_of(learner)).all()
    assert len(history_of(learner)) == epochs
    assert actions(session)[-1][1] == "drop" or name == "mixup"
    rows = [incident.diagnosis.dataset_indices for incident in incidents_of(session)]
    assert rows == [None if name == "mixup" else [BAD_ROW]] * epochs


class Log(nn.Module):
    def forward(self, x):
        return (x + 10).log()


def test_the_line_and_the_row_are_named_with_workers_too():
    rows = make_rows()
    rows[BAD_ROW][0][0] = -11
    with surefoot.auto() as session:
        fitted(TfmdDL(rows, bs=SIZE, shuffle=True, num_workers=2), epochs=1, first=Log)
    (found,) = (incident.diagnosis for incident in surefoot.load_incidents("incidents"))
    assert (found.op, found.lineno) == ("log", inspect.getsourcelines(Log.forward)[1] + 1)
    assert (found.dataset_indices, found.library) == ([BAD_ROW], None)
    assert "guarded Sequential (Adam) for 6 steps" in str(session)
    assert "learn.dls.train_ds" in str(session)


def test_no_row_is_named_once_a_transform_has_skipped_one():
    def skip_first(item):
        if item is rows[0] or torch.equal(item[0], rows[0][0]):
            raise SkipItemException
        return item

    rows = make_rows([48])
    with surefoot.auto(directory=None) as session:
        fitted(DataLoader(rows, bs=SIZE, after_item=skip_first, num_workers=1), epochs=1)
    (incident,) = incidents_of(session)
    assert (incident.diagnosis.dataset_indices, incident.diagnosis.batch_indices) == (None, None)


def test_a_tabular_learner_names_its_row():
    seed_everything()
    table = pd.DataFrame(np.random.normal(size=(128, 3)), columns=["a", "b", "y"]).assign(c=list("pq") * 64)
    table.loc[BAD_ROW, "y"] = np.nan
    loaders = TabularDataLoaders.from_df(
        table,
        procs=[Categorify, Normalize],
        cat_names=["c"],
        cont_names=["a", "b"],
        y_names="y",
        y_block=RegressionBlock,
        valid_idx=list(range(96, 128)),
        bs=SIZE,
        device="cpu",
    )
    learner = tabular_learner(loaders, layers=[8], n_out=1).remove_cb(ProgressCallback)
    with surefoot.auto(directory=None) as session:
        learner.fit_one_cycle(2)
    assert all_finite(learner.model)
    assert {(each.action, *each.diagnosis.dataset_indices) for each in incidents_of(session)} == {("drop", BAD_ROW)}


def test_lr_find_may_diverge(caplog):
    def search():
        learner = make_learner(make_rows(), **SET_UPS["torch"])
        found = learner.lr_find(end_lr=1e30, num_it=40, stop_div=False, show_plot=False)
        losses = repr(plain(learner.recorder.losses))
        assert not all_finite(learner.recorder.losses)
        learner.fit(1)
        return found, losses, state_of(learner)

    expected = search()
    with surefoot.auto(directory=None) as session:
        assert search() == expected
    assert [log.counts["steps"] for log in session.summary.runs()] == [6]
    assert not [record.message for record in caplog.records if record.name == "surefoot"]


def test_lr_find_gets_past_a_bad_row():
    with surefoot.auto(directory=None):
        learner = make_learner(make_rows([BAD_ROW]))
        (rate,) = learner.lr_find(num_it=40, show_plot=False)
    assert 1e-5 < rate < 1
    assert all_finite([learner.model, learner.recorder.losses])


def test_terminate_on_nan_ends_a_lost_run():
    with surefoot.auto(directory=None, replays=0) as session:
        learner = fitted(make_rows(range(96)), epochs=20, callbacks=lambda: [TerminateOnNaNCallback()])
    assert session.summary.runs()[0].is_lost
    assert 0 < len(history_of(learner)) < 20
    assert math.isnan(history_of(learner)[0][0])
    assert all_finite(learner.model)


def test_a_rollback_restores_the_slow_weights_too():
    class Ruin(Callback):
        def before_epoch(self):
            if self.epoch == 5:
                self.model[1].weight.data[0] = self.opt.slow_weights[1][0][0] = math.nan

    with surefoot.auto(directory=None, on_fault="rollback", snapshot_every=6) as session:
        learner = fitted(make_rows(), epochs=7, opt_func=optimizers.ranger, callbacks=lambda: [Ruin()])
    assert actions(session) == [(30, "rollback")]
    assert all_finite(learner.model)
    assert learner.opt.hypers[0]["lr"] == 0.01


class ExportEachEpoch(Callback):
    def after_epoch(self):
        self.learn.export("during.pkl")
        self.learn.save("during")


@pytest.mark.parametrize("name", ["plain", "torch"])
def test_an_export_has_nothing_of_surefoot_and_the_new_optimizer_is_guarded(name, monkeypatch):
    monkeypatch.setattr(DataLoaders, "new_empty", lambda self: None)  # which a list of rows lacks
    with surefoot.auto(directory=None, replays=0) as session:
        learner = fitted(make_rows([BAD_ROW]), callbacks=lambda: [ExportEachEpoch()], **SET_UPS[name])
        learner.export("after.pkl")
    for path in "during.pkl", "after.pkl", "models/during.pth":
        assert b"surefoot" not in Path(path).read_bytes().replace(bytes(Path(__file__)), b"")
    assert [action for _, action in actions(session)] == ["skip", "skip"]


def test_a_guard_of_the_programs_own_is_left_in_charge():
    with surefoot.auto(directory=None):
        learner = make_learner(make_rows([BAD_ROW]), **SET_UPS["torch"])
        learner.create_opt()
        guard = surefoot.Guard(learner.model, learner.opt.opt, on_fault="skip", directory=None)
        learner.fit(1)
    assert guard.counts["skips"] == 1
