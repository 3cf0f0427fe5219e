import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim import lr_scheduler

from surefoot._checks import Checks
from surefoot._records import Rollback, RootCause, StepMetrics
from surefoot._recovery.lr_backoff import LRLimits
from surefoot._recovery.strategy import RollbackAttempts, choose_strategy
from surefoot.schedules import Cosine, Scheduler
from tests.recovery.runs import Run, mlp


def strategies(kind, count, *, suggested_lr=None, reason="divergence", gap=50):
    """Yield what is chosen each time that the same trouble returns, under a constant learning rate of 0.1."""
    cause = kind and RootCause(kind=kind, evidence="", fix="Add an epsilon.", suggested_lr=suggested_lr, confirmed=True)
    attempts, limits = RollbackAttempts(), LRLimits()
    for step in range(200, 200 + gap * count, gap):
        history = [StepMetrics(earlier, 1.0, 1.0, 0.1) for earlier in range(step - 100, step)]
        trouble = {"step": step, "onset": step - 5, "reason": reason, "history": history, "root_cause": cause}
        trouble["helps"] = Checks.rollback_for(cause) if cause else Rollback.HELPS
        yield (strategy := choose_strategy(attempts, limits, max_rollbacks=3, **trouble))
        attempts, limits = strategy.attempts.after_restoring(100, snapshot_every=100), strategy.limits


@pytest.mark.parametrize(
    ("kind", "scales"),
    [
        (None, [1, 0.5, 0.25]),
        ("learning_rate", [0.5, 0.25, 0.125]),
        ("growth", [0.5, 0.25, 0.125]),
        ("bad_data", [1, 1, 1]),
        ("nondeterministic", [1, 1, 1]),
    ],
)
def test_the_root_cause_decides_when_the_learning_rate_is_lowered(kind, scales):
    assert [strategy.limits.scale for strategy in strategies(kind, 3)] == scales


def test_a_learning_rate_that_an_experiment_suggests_is_the_cap():
    (strategy,) = strategies("learning_rate", 1, suggested_lr=0.02)
    assert strategy.limits.ceiling == 0.02
    assert "at most 0.02" in strategy.remark


@pytest.mark.parametrize(("kind", "tries"), [("unsafe_op", 0), ("stale_gradients", 0), ("precision", 1)])
def test_a_cause_in_the_program_stops_the_run_with_its_fix(kind, tries):
    *earlier, last = strategies(kind, tries + 1, reason="skips")
    assert not any(strategy.why_stop for strategy in earlier)
    assert last.why_stop.endswith("change the program.")


@given(
    kind=st.sampled_from([None, "learning_rate", "bad_data", "precision", "weights_changed"]),
    reason=st.sampled_from(["divergence", "damage", "skips"]),
    gap=st.integers(5, 100),
)
def test_trouble_that_never_ends_stops_the_run_and_never_raises_the_learning_rate(kind, reason, gap):
    limits = LRLimits()
    for strategy in strategies(kind, 50, reason=reason, gap=gap):
        assert strategy.limits.scale <= limits.scale
        assert strategy.limits.ceiling <= limits.ceiling
        limits = strategy.limits
        if strategy.why_stop:
            return
    pytest.fail("it never stopped")


SCHEDULES = {
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 70),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=70, pct_start=0.2),
    "sequential": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer, total_iters=12), lr_scheduler.StepLR(optimizer, 9)], [12]
    ),
    "chained": lambda optimizer: lr_scheduler.ChainedScheduler([lr_scheduler.ExponentialLR(optimizer, 0.9)]),
    "surefoot's": lambda optimizer: Scheduler(optimizer, Cosine(0.01, steps=70)),
}


def scheduled(build):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    return Run(model, optimizer, build(optimizer), on_divergence="ignore")


@pytest.mark.parametrize("build", SCHEDULES.values(), ids=SCHEDULES)
def test_a_run_of_a_fixed_length_ends_where_its_schedule_does(build):
    run = scheduled(build)
    restored = [run.train(steps).roll_back().restored_step for steps in (35, 4)]
    run.train(29)
    assert restored == [20, 0]
    assert run.optimizer.param_groups[0]["lr"] == scheduled(build).train(68).optimizer.param_groups[0]["lr"]


def test_catching_up_does_not_cut_a_warm_up_short():
    run = scheduled(lambda optimizer: lr_scheduler.LinearLR(optimizer, total_iters=40))
    assert run.train(35).roll_back().restored_step == 20
    assert run.train(20).scheduler.last_epoch == 40
    assert run.train(11).scheduler.last_epoch == 35 + 20 + 11


def test_a_plateau_scheduler_gets_its_patience_back_and_is_not_stepped():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    plateau = lr_scheduler.ReduceLROnPlateau(optimizer, patience=99)
    run = Run(model, optimizer, plateau)
    run.scheduler, run.after_update = None, lambda: plateau.step(1.0)
    run.train(35).roll_back()
    run.train(15)
    assert plateau.num_bad_epochs == 19 + 15


def test_a_learning_rate_that_was_lowered_by_hand_stays_lowered():
    run = Run().train(30)
    run.optimizer.param_groups[0]["lr"] = 0.001
    assert run.train(5).roll_back().restored_step == 20
    assert run.optimizer.param_groups[0]["lr"] == 0.001
