import math

import pytest
import torch

from surefoot import TrainingDiverged
from surefoot.callbacks import TerminateOnNaN, add_to_loss, on_end_epoch, on_step_training
from tests.trainer.runs import assert_same_model, batches, fitted, make


@pytest.mark.parametrize("options", [{}, {"guard": False}, {"on_fault": "skip"}, {"replays": 0}], ids=str)
@pytest.mark.parametrize(("accumulate", "good"), [(1, 4), (3, 3)])
@pytest.mark.parametrize("monitor", ["running_loss", "loss"])
def test_a_bad_loss_stops_the_run_cleanly_before_the_update(monitor, accumulate, good, options, caplog):
    trainer = fitted(batches(9, bad=[4]), TerminateOnNaN(monitor), epochs=2, accumulate=accumulate, **options)
    assert caplog.text.count(f"{monitor} is NaN in training batch 4 of epoch 0, before the update") == 1
    assert len(trainer.incidents) == options.get("guard", True)
    reference = fitted(batches(9)[:good], accumulate=accumulate)
    assert_same_model(trainer, reference)


def test_the_guard_still_explains_the_fault():
    (incident,) = fitted(batches(bad=[2]), TerminateOnNaN()).incidents
    assert incident.diagnosis.phase == "input"


def test_a_healthy_run_is_left_alone(caplog):
    terminate = TerminateOnNaN()
    assert_same_model(fitted(batches(), terminate, epochs=2), fitted(batches(), epochs=2))
    assert (terminate.reason, caplog.text) == (None, "")


def test_a_term_that_a_later_callback_adds_is_seen():
    terminate = TerminateOnNaN()
    trainer = fitted(batches(), terminate, add_to_loss(lambda state: math.inf), guard=False)
    assert "running_loss is inf in training batch 0" in terminate.reason
    assert_same_model(trainer, make())


def test_a_fault_that_it_does_not_watch_is_still_raised():
    with pytest.raises(TrainingDiverged):
        fitted(batches(), TerminateOnNaN(), add_to_loss(lambda state: (state.y_pred * 0).sqrt().sum()))


def test_a_validation_step_is_reported():
    terminate = TerminateOnNaN("val_loss")
    assert len(make(terminate).fit(batches(), batches(bad=[1]), epochs=3)) == 1
    assert "val_loss is NaN after validation batch 1 of epoch 0" in terminate.reason


@pytest.mark.parametrize("bad", [math.inf, torch.tensor([1.0, math.nan])])
@pytest.mark.parametrize("order", [1, -1])
def test_a_metric_that_appears_late_is_checked_from_then_on(bad, order):
    values = {1: {"late": None}, 2: {"late": 1}, 3: {"late": bad}}
    late = on_end_epoch(lambda state: state.metrics.update(values.get(state.epoch, {})))
    terminate = TerminateOnNaN("late")
    assert len(fitted(batches(2), *[late, terminate][::order], epochs=6).state.history) == 4
    assert "at the end of epoch 3" in terminate.reason


def test_a_training_step_is_reported():
    late = on_step_training(lambda state: state.step == 2 and state.metrics.update(late=math.nan))
    terminate = TerminateOnNaN("late")
    fitted(batches(), late, terminate)
    assert "after training batch 2 of epoch 0" in terminate.reason


def test_a_metric_that_never_appears_is_reported_with_those_that_do(caplog):
    make(TerminateOnNaN("val_los"), TerminateOnNaN("val_loss")).fit(batches(), batches(1))
    (message,) = caplog.messages
    assert "'val_los' never appeared. The metrics are: loss, running_loss, skipped, val_loss." in message
