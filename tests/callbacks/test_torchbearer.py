"""The same callbacks in our Trainer and in the real torchbearer's Trial."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from surefoot import Trainer
from tests.trainer.runs import Recorder, assert_same_model, batches, fitted, make, parts

torchbearer = pytest.importorskip("torchbearer")
theirs = torchbearer.callbacks
pytestmark = pytest.mark.filterwarnings("ignore:.*(empty generator|Failed to retrieve key)")

MY_KEY = torchbearer.state_key("kept")


@theirs.on_forward
@theirs.on_forward_validation
def keep(state):
    state[MY_KEY] = state[torchbearer.Y_PRED].square().mean() * (state[torchbearer.BATCH] + state[torchbearer.EPOCH])


SCHEDULER, STEP = torchbearer.state_key("scheduler"), torchbearer.state_key("step")


def schedule(state):
    state[SCHEDULER] = torch.optim.lr_scheduler.StepLR(state[torchbearer.OPTIMIZER], 1, 0.5)
    state[STEP] = "mine"


def advance(state):
    assert state[STEP] == "mine"
    state[SCHEDULER].step()


@theirs.on_forward
def edit_a_copy(state):
    copy = state.copy()
    assert copy[torchbearer.Y_PRED] is state[torchbearer.Y_PRED]
    copy[torchbearer.Y_PRED] = copy[MY_KEY] = None
    assert MY_KEY not in state


def stop_at(hook):
    return getattr(theirs, hook)(lambda state: state.update({torchbearer.STOP_TRAINING: state[torchbearer.BATCH] == 1}))


CALLBACKS = {
    "none": lambda model: [],
    "weight decay": lambda model: [theirs.L2WeightDecay(0.1)],
    "weight decay on a list": lambda model: [theirs.L2WeightDecay(0.1, params=list(model.parameters()))],
    "clipping": lambda model: [theirs.GradientNormClipping(0.05)],
    "clipping on a list": lambda model: [theirs.GradientNormClipping(0.05, params=list(model.parameters()))],
    "early stopping": lambda model: [theirs.EarlyStopping(min_delta=10, patience=2)],
    "terminate": lambda model: [theirs.TerminateOnNaN()],
    "scheduler": lambda model: [theirs.StepLR(1, gamma=0.5)],
    "own key": lambda model: [keep, theirs.add_to_loss(lambda state: state[MY_KEY])],
    "own keys named like our attributes": lambda model: [theirs.on_start(schedule), theirs.on_end_epoch(advance)],
    "copy": lambda model: [edit_a_copy],
    "list": lambda model: [theirs.CallbackList([theirs.GradientClipping(0.01), theirs.Tqdm()])],
    "stop in training": lambda model: [stop_at("on_step_training")],
    "stop in validation": lambda model: [stop_at("on_step_validation")],
}


def both(choose, criterion=None):
    """Train, evaluate and train on with each trainer, and return its model, hooks and losses."""
    train, validation, runs = batches(), batches(2, seed=2), []
    for ours in (True, False):
        model, optimizer, usual = parts()
        recorder = Recorder()
        arguments = {"callbacks": [recorder, *choose(model)], "metrics": ["loss"]}
        if ours:
            trainer = Trainer(model, optimizer, criterion or usual, progress=False, **arguments)
            history = [dict(epoch) for epoch in trainer.fit(train, validation, epochs=4)]
            trainer.evaluate(validation)
            trainer.fit(train, validation, epochs=6)
        else:
            trial = torchbearer.Trial(model, optimizer, criterion or usual, verbose=0, **arguments)
            history = [dict(epoch) for epoch in trial.with_generators(train, validation).run(4)]
            trial.evaluate()
            trial.run(6)
        runs.append((model, recorder.calls, [epoch[name] for epoch in history for name in ("loss", "val_loss")]))
    return runs


@pytest.mark.parametrize("name", CALLBACKS)
def test_hook_order_weights_and_losses_equal_those_of_a_trial(name):
    (model, calls, losses), (their_model, their_calls, their_losses) = both(CALLBACKS[name])
    assert calls == their_calls
    assert losses == pytest.approx(their_losses)
    assert_same_model(model, their_model)


def test_mixup_works_with_its_criterion_of_the_state():
    (model, *_), (their_model, *_) = both(lambda model: [theirs.Mixup()], theirs.Mixup.mixup_loss)
    assert_same_model(model, their_model)


@pytest.mark.parametrize(
    ("callback", "criterion", "their_name"),
    [
        (theirs.Mixup(lam=0.7), theirs.Mixup.mixup_loss, "mixup_acc"),
        (theirs.LabelSmoothingRegularisation(0.1, 3), torch.nn.CrossEntropyLoss(), "acc"),
    ],
)
def test_accuracy_with_mixed_or_soft_targets_equals_theirs(callback, criterion, their_name):
    data, arguments = batches(), {"callbacks": [callback], "metrics": ["acc"]}
    [ours] = Trainer(*parts()[:2], criterion, progress=False, **arguments).fit(data)
    [their] = torchbearer.Trial(*parts()[:2], criterion, verbose=0, **arguments).with_train_generator(data).run(1)
    assert 0 < ours["acc"] == pytest.approx(their[their_name])


@pytest.mark.parametrize(("accumulate", "good"), [(1, 4), (3, 3)])
@pytest.mark.parametrize("replays", [0, 1])
def test_their_terminate_on_nan_stops_cleanly_with_the_weights_intact(accumulate, good, replays, capsys):
    trainer = fitted(batches(9, bad=[4]), theirs.TerminateOnNaN(), epochs=2, accumulate=accumulate, replays=replays)
    assert "Invalid running_loss, terminating" in capsys.readouterr().out
    assert_same_model(trainer, fitted(batches(9)[:good], accumulate=accumulate))


def test_their_checkpointer_logger_and_early_stopping_resume():
    stopping = theirs.EarlyStopping("loss", patience=9)
    fitted(batches(), stopping, theirs.MostRecent("last.pt"), theirs.CSVLogger("log.csv"), epochs=2)
    fresh = theirs.EarlyStopping("loss", patience=9)
    make(fresh).load_state_dict(torch.load("last.pt", weights_only=True))
    assert fresh.best == stopping.best < 2
    assert len(Path("log.csv").read_text().splitlines()) == 3


def test_we_do_not_import_it():
    code = "import sys; from surefoot import Trainer; sys.exit('torchbearer' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
