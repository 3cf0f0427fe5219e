import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchmetrics.classification import MulticlassAccuracy

from surefoot import TrainingDiverged
from surefoot.callbacks import add_to_loss, on_backward, on_sample, on_step_training, once, only_if
from tests.trainer.runs import Recorder, assert_same_model, batches, fitted, make


def test_the_default_guard_stops_with_the_last_good_model():
    recorder = Recorder()
    trainer = make(recorder)
    with pytest.raises(TrainingDiverged) as raised:
        trainer.fit(batches(bad=[3]))
    assert trainer.incidents == [raised.value.incident]
    assert (raised.value.incident.step, raised.value.incident.diagnosis.phase) == (3, "input")
    assert recorder.calls[-1] == "on_end"
    assert_same_model(trainer, fitted(batches()[:3]))


def test_without_the_guard_the_fault_lands():
    trainer = fitted(batches(bad=[3]), guard=False)
    assert trainer.state.model[0].weight.isnan().all()
    assert trainer.incidents == []


def strict_accuracy(y_pred, y_true):
    assert y_pred.isfinite().all()
    return (y_pred.argmax(1) == y_true).float().mean()


@settings(max_examples=15)
@given(accumulate=st.integers(1, 3), bad=st.integers(0, 7))
def test_a_skip_leaves_the_model_and_the_history_of_a_run_without_that_window(accumulate, bad):
    options = {
        "accumulate": accumulate,
        "metrics": [strict_accuracy, MulticlassAccuracy(3, validate_args=True)],
    }
    skipping = fitted(batches(8, bad=[bad]), on_fault="skip", **options)
    clean = fitted([b for i, b in enumerate(batches(8)) if i // accumulate != bad // accumulate], **options)
    assert_same_model(skipping, clean)
    assert skipping.state.history == [{**clean.state.history[0], "skipped": 1}]
    assert [incident.step for incident in skipping.incidents] == [bad // accumulate]


@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_replay_fires_no_hook_of_a_callback_that_only_looks(accumulate):
    faulty, healthy = Recorder(), Recorder()
    trainer = fitted(batches(bad=[1]), faulty, on_fault="skip", accumulate=accumulate)
    fitted(batches(), healthy, accumulate=accumulate)
    assert trainer.incidents[0].diagnosis.reproduced
    assert faulty.calls == healthy.calls


def test_callbacks_are_told_which_step_was_skipped():
    seen = []
    fitted(batches(3, bad=[1]), on_step_training(lambda s: seen.append((s.step, s.skipped))), on_fault="skip")
    assert seen == [(0, False), (1, True), (2, False)]


def test_a_fault_in_an_added_loss_is_traced_to_its_line_even_if_it_fires_once():
    @once
    @only_if(lambda state: state.step == 2)
    @add_to_loss
    def penalty(state):
        return torch.log(state.y_pred.sum() * 0)

    (incident,) = fitted(batches(), penalty, on_fault="skip").incidents
    assert (incident.step, incident.diagnosis.op) == (2, "log")
    assert incident.diagnosis.function.endswith("penalty")


@pytest.mark.parametrize(
    "spoil",
    [
        on_sample(lambda state: state.step == 2 and setattr(state, "x", state.x / 0)),
        on_backward(lambda state: state.step == 2 and state.model[0].weight.grad.div_(0)),
    ],
)
def test_a_callback_that_spoils_a_step_is_part_of_its_replay(spoil):
    (incident,) = fitted(batches(), spoil, on_fault="skip").incidents
    assert incident.diagnosis.reproduced


def test_a_callback_that_fails_in_the_replay_does_not_end_the_run(caplog):
    trainer = fitted(batches(bad=[1]), add_to_loss(lambda state: 1 / (not state.replaying)), on_fault="skip")
    assert trainer.state.history[0]["skipped"] == 1
    assert "could not be diagnosed" in caplog.text


def test_incidents_and_step_numbers_carry_over_to_the_next_fit():
    trainer = fitted(batches(bad=[1]), on_fault="skip")
    trainer.fit(batches(bad=[1]), epochs=2)
    assert [incident.step for incident in trainer.incidents] == [1, 7]


def test_the_guard_s_options_reach_as_far_as_rollback():
    options = {"on_fault": "rollback", "snapshot_every": 5, "max_consecutive_skips": 2}
    trainer = fitted(batches(30, bad=[12, 13, 14]), **options)
    assert [incident.action for incident in trainer.incidents] == ["skip", "skip", "rollback"]
    assert trainer.state.history[0]["skipped"] == 3


def test_the_guard_is_gone_after_fit():
    state = fitted(batches()).state
    state.model(torch.full((2, 4), torch.nan)).sum().backward()
    state.optimizer.step()
    assert state.model[0].weight.isnan().all()
