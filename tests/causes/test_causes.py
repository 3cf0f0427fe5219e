import pytest
import torch

from surefoot._checks import history
from surefoot._checks.experiments import Experiments
from surefoot._guard import attach
from tests.causes import runs
from tests.causes.runs import BROKEN, HEALTHY


def first_cause(run, **options):
    return next(incident for incident in run.train(until_cause=True, **options) if incident.root_cause)


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_run_gets_its_cause_and_place(name):
    run, kind, places = BROKEN[name]
    cause = first_cause(run()).root_cause
    assert cause.kind == kind
    assert not places or cause.names[0].partition(".")[0] in places


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_is_told_nothing(name):
    assert HEALTHY[name]().train() == []


class OverflowsEverywhere(runs.Half):
    def build(self):
        return runs.around(lambda h: h / (4000 * h).square().mean(1, keepdim=True).sqrt())


@pytest.mark.parametrize("run", [runs.RmsPropTooFast, runs.LayerReset, runs.Detached, OverflowsEverywhere])
def test_experiments_leave_the_run_as_it_was(run):
    class WithDropout(run):
        steps = 130

        def build(self):
            return torch.nn.Sequential(torch.nn.BatchNorm1d(12), torch.nn.Dropout(0.1), super().build())

        def before(self, step):
            if run is runs.LayerReset and step == 110:
                self.model[2][2].reset_parameters()
            elif run is runs.RmsPropTooFast:
                super().before(step)

    guarded = WithDropout()
    assert any(incident.root_cause.confirmed for incident in guarded.train())
    rng_state, plain = torch.get_rng_state(), WithDropout()
    plain.train(guarded=False)
    assert torch.equal(rng_state, torch.get_rng_state())
    torch.testing.assert_close(guarded.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("run", "kind", "confirmed"),
    [
        (runs.RateJumps, "learning_rate", False),
        (runs.StaleMomentum, "optimizer_state", True),
        (runs.Outlier, "bad_data", True),
        (runs.OneHugeWeight, "weights_changed", False),
    ],
)
def test_a_model_too_large_to_copy_still_gets_its_cause(run, kind, confirmed, monkeypatch):
    monkeypatch.setattr(history, "_SMALL_MODEL_BYTES", 0)
    cause = first_cause(run()).root_cause
    assert (cause.kind, cause.confirmed) == (kind, confirmed)


def test_the_suggested_learning_rate_trains():
    cause = first_cause(runs.RmsPropTooFast()).root_cause

    class Mended(runs.RmsPropTooFast):
        def before(self, step):
            self.set_lr(cause.suggested_lr)

    assert Mended().train() == []


def test_no_sample_is_blamed_when_the_weights_fail_on_other_batches():
    incident = first_cause(runs.RawVariance())
    assert (incident.diagnosis.samples, incident.diagnosis.cause) == (None, "model")


class RolledBack(runs.Run):
    """Its weights are reset at step 110, and the guard warms the learning rate up again for 50 steps."""

    steps = 240

    def before(self, step):
        if step == 110:
            for layer in self.model[::2]:
                layer.weight.data.normal_(0, 3)


def test_a_rise_after_a_rollback_is_counted_from_the_rate_that_the_guard_had_warmed_up_to():
    class Raised(RolledBack):
        def before(self, step):
            super().before(step)
            self.set_lr(2.0 if step >= 180 else self.lr)

    incidents = Raised().train(on_divergence="rollback")
    assert [incident.step < 130 for incident in incidents if incident.action == "rollback"][:1] == [True]
    cause = next(incident.root_cause for incident in incidents if incident.step >= 180)
    assert f"It has risen from {runs.Run.lr:.3g}." in cause.evidence


@pytest.mark.parametrize("make_lr", [float, torch.tensor])
def test_the_last_update_and_the_guards_warm_up_are_known_in_a_run_that_resumes_after_a_rollback(make_lr):
    first = RolledBack()
    with runs.surefoot.Guard(first.model, first.optimizer, on_divergence="rollback", directory=None) as guard:
        while not guard.counts["rollbacks"]:
            first.before(guard.counts["steps"])
            first.update(first.loss(*first.batch(0)))
        state = guard.state_dict()
    first.set_lr(make_lr(first.lr))
    guard, controller = attach(first.model, first.optimizer, on_divergence="rollback", directory=None)
    with guard:
        guard.load_state_dict(state)
        for _ in range(10):
            before = first.model[0].weight.detach().clone()
            first.update(first.loss(*first.batch(0)))
        known = controller.state.checks.history_of(first.optimizer)
        torch.testing.assert_close(
            next(known.last_updates())[1](), first.model[0].weight - before, rtol=0.01, atol=1e-7
        )
        assert known.rewarmed_lr == pytest.approx(first.lr * 10 / 50)


def test_a_batch_with_no_labels_is_bad_data():
    class Unlabelled(runs.Run):
        steps = 20

        def batch(self, step):
            x, y = super().batch(step)
            return x, y.fill_(-100) if step == 16 else y

    with pytest.raises(runs.surefoot.TrainingDiverged) as stop:
        Unlabelled().train(on_fault="stop")
    incident = stop.value.incident
    assert (incident.root_cause.kind, incident.root_cause.evidence) == (
        "bad_data",
        "The batch has no label to learn from.",
    )


def test_an_unsafe_operation_gets_the_fix_of_its_hint():
    assert first_cause(runs.RootOfZero()).root_cause.fix.startswith("Add an epsilon under the root")


def test_a_stop_carries_the_cause():
    with pytest.raises(runs.surefoot.TrainingDiverged, match=r"learning rate of 0\.6 is too high") as stop:
        runs.RateJumps().train(on_divergence="stop")
    assert stop.value.incident.root_cause.kind == "learning_rate"


def test_without_replays_a_cause_comes_from_the_history_and_says_so():
    cause = first_cause(runs.RateJumps(), replays=0).root_cause
    assert (cause.kind, cause.confirmed) == ("learning_rate", False)
    assert "No experiment was run" in cause.evidence


def test_a_cause_that_no_rule_knows_is_called_unknown():
    class SwitchedOff(runs.Run):
        def build(self):
            model = runs.around(lambda h: h.relu() * model.gain)
            return model

        def make_optimizer(self):
            return torch.optim.SGD(self.model.parameters(), lr=0.1)

        def before(self, step):
            self.model.gain = 1.0 if step < 110 else 0.01

    (incident,) = SwitchedOff().train()
    assert incident.root_cause is None
    assert "it is not this batch" in incident.message


def test_a_silent_failure_is_reported_once_and_soon_after_it_starts():
    class CutLate(runs.Run):
        steps = 460

        def build(self):
            model = runs.around(lambda h: h.relu().detach() if model.is_cut else h.relu())
            return model

        def before(self, step):
            self.model.is_cut = step >= 190

    (incident,) = CutLate().train()
    assert (incident.kind, incident.action, incident.root_cause.names) == ("warning", "warn", ("0.weight", "0.bias"))
    assert incident.step <= 190 + 200


def test_the_same_fault_is_not_investigated_again(monkeypatch):
    class Often(runs.Run):
        steps = 80

        def batch(self, step):
            x, y = super().batch(step)
            x[1] = x[0] if step % 10 == 9 else x[1]
            return x, y

        loss = runs.RootOfZero.loss

    replayed = []
    run = Experiments.run
    monkeypatch.setattr(Experiments, "run", lambda *args, **kwargs: replayed.append(1) or run(*args, **kwargs))
    assert [incident.root_cause.kind for incident in Often().train()] == ["unsafe_op"] * 8
    assert len(replayed) <= 3


def test_a_failure_of_the_investigation_is_logged_once_and_the_run_goes_on(monkeypatch, caplog):
    monkeypatch.setattr(history.History, "follow_parameters", lambda *_: 1 / 0)
    (incident,) = runs.NanInput().train()
    assert (incident.step, incident.action) == (40, "skip")
    assert sum(record.levelname == "WARNING" and bool(record.exc_info) for record in caplog.records) == 1


def test_the_history_of_layers_shows_where_the_trouble_began():
    layers = first_cause(runs.LayerReset()).layers
    assert layers.layers == ("0", "2", "4")
    assert layers.steps[-1] == 110
    assert [series[-1] < series[-2] for series in layers.weight_norms] == [False, True, False]


def test_a_gradual_rise_is_sampled_closely():
    incident = first_cause(runs.TargetsFeedBack())
    assert sum(incident.step - 20 <= step for step in incident.layers.steps) >= 4


@pytest.mark.parametrize("constant", [torch.nan, torch.inf])
def test_an_operation_is_not_called_unsafe_for_a_constant_that_was_already_bad(constant):
    class Planted(runs.Run):
        steps = 20

        def before(self, step):
            self.factor = constant if step == 16 else 1.0

        def loss(self, x, y):
            return super().loss(x, y) * self.factor

    (incident,) = Planted().train()
    assert incident.root_cause is None


def test_a_suspicion_that_a_replay_clears_is_recorded_with_its_replays():
    run = runs.Run()
    run.model = runs.TwoHeads(lambda h: h)
    run.optimizer = run.make_optimizer()
    with runs.surefoot.Guard(run.model, run.optimizer, directory=None) as guard:
        run.train(guarded=False)
    (incident,) = guard.incidents
    assert incident.action == "record"
    assert "some parameters get no gradient, but nothing is wrong (replays: " in incident.message


@pytest.mark.parametrize("factor", [1e4, 1e12])
def test_huge_first_losses_do_not_hide_overwritten_weights(factor):
    class HugeStart(runs.LayerReset):
        def loss(self, x, y):
            return super().loss(x, y) + self.constant

        def before(self, step):
            super().before(step)
            self.constant = factor * (step < 3)

    incident = first_cause(HugeStart())
    assert (incident.kind, incident.step, incident.root_cause.kind) == ("warning", 110, "weights_changed")
