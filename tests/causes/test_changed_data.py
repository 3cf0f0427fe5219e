"""A run whose task changes on purpose forgets its earlier batches. That says nothing against its learning rate."""

import pytest
import torch

from surefoot._checks import history
from tests.causes import runs

CHANGE = 110


class NewTargets(runs.Regression):
    steps, lr = 140, 0.1

    def batch(self, step):
        x, y = super().batch(step)
        return x, 3 * y + 1 if step >= CHANGE else y


class NewTeacher(runs.Regression):
    steps, lr = 140, 0.03

    def make_optimizer(self):
        return torch.optim.Adam(self.model.parameters(), self.lr)

    def batch(self, step):
        if step == CHANGE:
            self.centres = torch.randn(6, 12)
        x, y = super().batch(step)
        return x, 2 * y if step >= CHANGE else y


class DuringWarmUp(NewTargets):
    def before(self, step):
        self.set_lr(self.lr * (step + 1) / self.steps)


@pytest.mark.parametrize("is_copied", [True, False], ids=["small", "too large to copy"])
@pytest.mark.parametrize("run", [NewTargets, NewTeacher, DuringWarmUp])
def test_a_new_task_is_called_changed_data_or_gets_no_cause(run, is_copied, monkeypatch):
    if not is_copied:
        monkeypatch.setattr(history, "_SMALL_MODEL_BYTES", 0)
    incidents = run().train()
    assert {each.root_cause.kind for each in incidents if each.root_cause} <= {"bad_data"}
    for each in incidents:
        assert "reset_detector()" in str(each) or "outlier" in str(each)
        assert "not this batch" not in str(each)


def test_without_replays_a_new_task_is_not_put_down_to_the_learning_rate():
    (incident,) = (each for each in NewTargets().train(replays=0) if each.kind == "divergence")
    assert incident.root_cause is None
    assert f"The loss jumped at step {CHANGE}, after ordinary updates." in str(incident)


def test_a_rate_that_is_raised_as_the_task_changes_is_still_named():
    class Raised(NewTeacher):
        def before(self, step):
            self.set_lr(1.0 if step >= CHANGE else self.lr)

    assert [each.root_cause.kind for each in Raised().train() if each.kind == "divergence"] == ["learning_rate"]
