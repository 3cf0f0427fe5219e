"""Without a private part of a framework, one feature goes off with one warning, and skips stay exact."""

import functools

import pytest
from lightning.pytorch.callbacks import LambdaCallback
from transformers import TrainerCallback

from tests.guard.rigs import make_batches, without
from tests.integrations.entry_points import HuggingFaceRun, LightningRun, as_loader

BATCHES = make_batches(3, {1: "input"})


def remove(patch, trainer, path):
    """Remove an attribute while the guard starts. The framework itself needs it afterwards."""
    *parents, name = path.split(".")
    owner = functools.reduce(getattr, parents, trainer)
    patch.delattr(next(each for each in (owner, *type(owner).__mro__) if name in vars(each)), name)


def assert_only_warned(run, caplog, lost):
    assert run.state() == type(run)().train(without(BATCHES, [1])).state()
    assert [(i.step, i.action, i.diagnosis.samples) for i in run.incidents] == [(1, "skip", [2])]
    (warning,) = (message for message in caplog.messages if "private API" in message)
    assert lost in warning


@pytest.mark.parametrize(
    ("name", "lost"),
    [
        ("_globalstep_last_logged", "logged loss"),
        ("_maybe_log_save_evaluate", "logged loss"),
        ("_save_checkpoint", "Checkpoints"),
    ],
)
def test_hugging_face(name, lost, caplog):
    patch, removing, restoring = pytest.MonkeyPatch(), TrainerCallback(), TrainerCallback()
    removing.on_train_begin = lambda *_, **__: remove(patch, run.trainer, name)
    restoring.on_train_begin = lambda *_, **__: patch.undo()
    run = HuggingFaceRun(guard={}).build(BATCHES, [removing])
    run.trainer.add_callback(restoring)

    run.trainer.train()
    assert_only_warned(run, caplog, lost)


@pytest.mark.parametrize(
    ("name", "lost"),
    [("_results", "logs"), ("_batches_that_stepped", "global_step"), ("update_lr_schedulers", "schedulers")],
)
def test_lightning(name, lost, caplog):
    patch = pytest.MonkeyPatch()
    removing = LambdaCallback(on_train_start=lambda trainer, _: remove(patch, trainer.fit_loop.epoch_loop, name))
    run = LightningRun(guard={}).build([removing])
    run.trainer.callbacks.append(LambdaCallback(on_train_start=lambda *_: patch.undo()))
    run.trainer.fit(run.module, as_loader(BATCHES))
    assert_only_warned(run, caplog, lost)
