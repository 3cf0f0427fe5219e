"""`Guard(model, optimizer)` alone, in loops that were not written for it."""

import copy
import gc
import inspect
import math
import sys
import weakref
from contextlib import suppress
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.nn import functional as F
from torch.optim import lr_scheduler

from surefoot import Guard, TrainingDiverged, all_finite, diagnose, load_incidents
from tests.guard.rigs import FAULTS, Rig, line_of, loss_fn, make_batch, make_batches, plain, state_of, without

guard_of = partial(Guard, on_fault="skip", directory=None)


def without_dropout(model):
    model.drop = nn.Identity()
    return model


class OneLineRig(Rig):
    """Draws no random numbers, since a guard that is not handed the batch never rewinds the RNG state."""

    def guarded(self, **options):
        self.one_line = guard_of(self.model, self.optimizer, **options)
        return self

    def backward(self, batch):
        with torch.autocast(self.device, dtype=self.autocast, enabled=bool(self.autocast)):
            loss = loss_fn(self.model, batch)
        self.scaler.scale(loss / self.accumulate).backward()


def make_rig(**settings):
    return OneLineRig(wrap=without_dropout, **settings)


def linear():
    torch.manual_seed(0)
    model = nn.Linear(4, 1)
    return model, optim.Adam(model.parameters())


def step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@pytest.mark.parametrize(
    ("fault", "settings"),
    [(fault, {"clip": "norm" if fault == "infinite_gradient" else "value"}) for fault in FAULTS]
    + [("backward", {"accumulate": 3}), ("buffer", {"accumulate": 3, "clip": "norm"})]
    + [("input", {"scale": 8.0, "autocast": torch.float16}), ("forward", {"scale": 8.0, "accumulate": 2})],
)
@pytest.mark.filterwarnings("ignore:Detected call of")
def test_it_finds_the_loss_the_scaler_the_scheduler_and_the_accumulation(fault, settings):
    faults, accumulate = {0: fault, 7: fault}, settings.get("accumulate", 1)
    batches = make_batches(12, faults)
    expected = make_rig(**settings).train(without(batches, faults, accumulate)).state()
    rig = make_rig(**settings).guarded().train(batches)
    assert rig.state() == expected
    assert [(i.step, i.diagnosis.samples) for i in rig.one_line.incidents] == [(0, [2]), (7 // accumulate, [2])]


@pytest.mark.parametrize("is_earlier_run", [False, True])
def test_a_scaled_value_without_a_backward_pass_is_not_taken_for_the_loss(is_earlier_run):
    rig = make_rig().guarded()
    torch.amp.GradScaler("cpu").scale(torch.tensor(torch.nan, requires_grad=is_earlier_run))
    if is_earlier_run:
        rig.one_line.close()
        rig = make_rig().guarded()
    assert not rig.train(make_batches(2)).one_line.incidents


def test_without_the_recording_updates_are_still_skipped():
    batches = make_batches(4, {2: "input"})
    rig = make_rig().guarded(record=False).train(batches)
    assert all_finite(rig.model)
    assert rig.scheduler.last_epoch == 3
    assert [(i.action, i.diagnosis.harm, i.diagnosis.op) for i in rig.one_line.incidents] == [
        ("skip", "the loss is NaN", None)
    ]


def test_a_scheduler_that_steps_once_per_epoch_keeps_its_turn():
    rig = make_rig(make_scheduler=None).guarded()
    scheduler = lr_scheduler.StepLR(rig.optimizer, 1)
    for _ in range(3):
        rig.train(make_batches(3, {2: "input"}))
        scheduler.step()
    assert scheduler.last_epoch == 3


def test_every_kind_of_fault_and_the_one_that_stops_the_run_are_diagnosed():
    rig = make_rig().guarded(replays=1, max_consecutive_skips=2)
    with pytest.raises(TrainingDiverged) as caught:
        rig.train(make_batches(20, dict.fromkeys(range(0, 14, 2), "input") | dict.fromkeys([15, 16, 17], "forward")))
    assert (caught.value.incident.step, caught.value.incident.diagnosis.lineno) == (17, line_of("forward culprit"))
    assert all(incident.diagnosis.samples == [2] for incident in rig.one_line.incidents)


@pytest.mark.parametrize(("policy", "skips"), [("stop", 0), ("skip", 1)])
def test_a_state_saved_in_a_faulty_iteration_records_what_happened(policy, skips):
    rig, states = Rig().guarded(on_fault=policy), []
    for batch in rig.guard.watch([make_batch(0, "input")]):
        rig.backward(batch)
        rig.update()
        states.append(rig.guard.state_dict())
        break
    assert (states[0]["counts"]["skips"], states[0]["incidents"][0]["action"]) == (skips, policy)
    assert states[0]["counts"] == rig.guard.counts


@pytest.mark.parametrize("watched", [False, True])
def test_a_loop_that_samples_its_own_batch_never_draws_the_bad_one_again(watched):
    model, optimizer = linear()
    rows, drawn = torch.randn(100, 4), []
    rows[7] = math.nan
    guard = guard_of(model, optimizer, replays=0)
    for _ in guard.watch(range(100)) if watched else range(100):
        drawn.append(torch.randint(100, (8,)))
        step(optimizer, model(rows[drawn[-1]]).square().mean())
    assert guard.counts["skips"] == sum(7 in indices for indices in drawn) > 0
    assert len({tuple(indices.tolist()) for indices in drawn}) == 100


def test_a_bad_timestep_is_not_drawn_again_for_the_next_batch():
    model, optimizer = linear()
    guard, times = guard_of(model, optimizer), []
    for x in guard.watch(torch.randn(30, 2, 4)):
        time = torch.randint(10, ())
        times.append(int(time))
        step(optimizer, (model(x) / time).square().mean())
    assert 0 < guard.counts["skips"] == times.count(0) < 8


def test_a_spoiled_rollout_is_waited_out_only_while_the_weights_are_healthy():
    model, optimizer = linear()
    guard, states = guard_of(model, optimizer, replays=1), torch.randn(16, 4)
    for level in (0.0, math.nan, 0.0):
        returns = torch.full((16, 1), level)
        for index in guard.watch(range(16)):
            step(optimizer, F.mse_loss(model(states[index]), returns[index]))
    assert (guard.counts["skips"], guard.healthy) == (16, True)


def test_each_network_of_a_gan_is_skipped_for_its_own_loss():
    generator, critic = nn.Linear(2, 4), nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1), nn.Sigmoid())
    optimizers = [optim.Adam(critic.parameters()), optim.Adam(generator.parameters())]
    guard, data = guard_of([generator, critic], optimizers), torch.randn(4, 8, 4)
    data[2, 5, 0] = math.nan
    for real in data:
        fake = generator(torch.randn(8, 2))
        critic.zero_grad()
        F.binary_cross_entropy(critic(real), torch.ones(8, 1)).backward()
        F.binary_cross_entropy(critic(fake.detach()), torch.zeros(8, 1)).backward()
        optimizers[0].step()
        step(optimizers[1], F.binary_cross_entropy(critic(fake), torch.ones(8, 1)))
    assert [int(next(iter(each.state.values()))["step"]) for each in optimizers] == [3, 4]
    assert [incident.diagnosis.samples for incident in guard.incidents] == [[5]]
    assert all_finite([generator, critic])


def test_another_models_loss_is_not_this_guards():
    (model, optimizer), (other, _) = linear(), linear()
    guard = guard_of(model, optimizer)
    model(torch.ones(4)).backward()
    other(torch.full((4,), math.nan)).backward()
    diagnose(model, torch.full((2, 4), math.nan), lambda model, x: model(x).sum())
    optimizer.step()
    assert guard.incidents == []


def test_an_optimizer_over_a_bare_tensor_and_parameters_that_come_later():
    point, later = torch.ones(3, requires_grad=True), torch.zeros(2, requires_grad=True)
    optimizer = optim.SGD([point], lr=0.1)
    guard = guard_of(None, optimizer)
    step(optimizer, point.square().sum())
    optimizer.add_param_group({"params": [later]})
    step(optimizer, point.sum() + later.sqrt().sum())
    assert [incident.diagnosis.op for incident in guard.incidents] == ["SqrtBackward0"]
    assert all_finite([point, later])


class TestErrors:
    @pytest.mark.parametrize(
        "compute",
        [
            lambda y: F.binary_cross_entropy(y.sigmoid(), torch.ones_like(y)),
            lambda y: -torch.distributions.Normal(y, 1.0).log_prob(torch.ones_like(y)).mean(),
            lambda y: (y * torch.multinomial(y.repeat(1, 2).softmax(1), 1)).mean(),
        ],
        ids=["bce", "normal", "multinomial"],
    )
    @pytest.mark.parametrize("policy", ["skip", "stop"])
    def test_an_error_over_a_nan_is_a_fault(self, compute, policy):
        (model, optimizer), x = linear(), torch.randn(8, 4)
        x[3, 0] = math.nan
        guard, before = guard_of(model, optimizer, on_fault=policy, directory="out"), plain(model.state_dict())
        if policy == "skip":
            step(optimizer, compute(model(x)))
        else:
            with pytest.raises((RuntimeError, ValueError)) as caught:
                compute(model(x))
            assert not isinstance(caught.value, TrainingDiverged)
            assert "sample 3" in caught.value.__notes__[0]
        assert [(i.action, i.diagnosis.samples) for i in load_incidents("out")] == [(policy, [3])]
        assert (plain(model.state_dict()), len(guard.incidents)) == (before, 1)

    def test_outside_training_the_error_reaches_the_user_explained(self):
        model, optimizer = linear()
        guard = guard_of(model, optimizer)
        with torch.no_grad(), pytest.raises(ValueError, match="loc") as caught:
            torch.distributions.Normal(model(torch.full((2, 4), math.nan)), 1.0)
        assert guard.incidents == [caught.value.surefoot_incident]

    def test_the_loops_own_assertion_is_explained(self):
        model, optimizer = linear()
        with pytest.raises(AssertionError) as caught, guard_of(model, optimizer):  # noqa: PT012
            loss = (model(torch.ones(2, 4)) * 0).log().mean()
            assert loss.isfinite()
        assert caught.value.surefoot_incident.diagnosis.op == "log"

    def test_an_unrelated_error_is_untouched(self):
        model, optimizer = linear()
        with pytest.raises(RuntimeError, match="shapes") as caught, guard_of(model, optimizer) as guard:
            model(torch.ones(2, 5))
        assert (vars(caught.value), guard.incidents) == ({}, [])

    def test_clipping_that_rejects_a_nan_does_not_end_the_run(self):
        model, optimizer = linear()
        guard = guard_of(model, optimizer)
        model(torch.full((4,), math.nan)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
        optimizer.step()
        assert guard.skipped


def test_a_nan_under_evaluation_gives_one_warning_with_its_row():
    (model, optimizer), rows = linear(), torch.randn(12, 4)
    rows[9, 1] = math.nan
    guard = guard_of(model.eval(), optimizer)
    with torch.no_grad():
        for x in [*torch.utils.data.DataLoader(rows[:8], 4)]:
            model(x)
        assert guard.incidents == []
        for _ in range(2):
            for x in torch.utils.data.DataLoader(rows, 4):
                model(x)
    assert [(i.kind, i.action, i.diagnosis.dataset_indices) for i in guard.incidents] == [("warning", "warn", [9])]


@pytest.mark.parametrize("watched", [False, True])
def test_ctrl_c_at_any_moment_leaves_a_clean_model(watched):
    def train(interrupt_at):
        rig, calls = make_rig(make_scheduler=None), iter(range(10**6))
        guard, batches = guard_of(rig.model, rig.optimizer, replays=0), [make_batch(0, "buffer")]
        before = plain(rig.model.state_dict())

        def ctrl_c(frame, event, _):
            frame.f_trace_lines = event == "call"
            if event == "call" and frame.f_code.co_flags & inspect.CO_GENERATOR:
                return ctrl_c  # its next line: here, unlike at any signal, Python 3.10 would run none of its handlers
            if event in ("call", "line") and "/_guard/" in frame.f_code.co_filename and next(calls) == interrupt_at:
                raise KeyboardInterrupt
            return None

        try:
            with guard:
                for batch in guard.watch(batches) if watched else batches:
                    loss = loss_fn(rig.model, batch)
                    sys.settrace(ctrl_c)
                    step(rig.optimizer, loss)
                    sys.settrace(None)
        except KeyboardInterrupt:
            pass
        assert plain(rig.model.state_dict()) == before, interrupt_at
        return next(calls)

    for moment in range(train(None)):
        train(moment)


@pytest.mark.parametrize("watched", [False, True])
@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("kind", [optim.Adam, type("UsersAdam", (optim.Adam,), {})])
def test_a_fault_is_diagnosed_after_an_update_whose_error_the_loop_caught(kind, scaled, watched):
    def train(batches, guarded):
        rig = make_rig(make_optimizer=kind, make_scheduler=None)
        guard = guard_of(rig.model, rig.optimizer) if guarded else None
        updates = iter(range(10))

        def run_out_of_memory(*arguments):
            if next(updates) == 2:
                raise torch.OutOfMemoryError
            return kind._init_group(rig.optimizer, *arguments)

        rig.optimizer._init_group = run_out_of_memory
        scaler = torch.amp.GradScaler("cpu", init_scale=8.0, enabled=scaled)
        for batch in guard.watch(batches) if guard and watched else batches:
            rig.optimizer.zero_grad()
            scaler.scale(loss_fn(rig.model, batch)).backward()
            with suppress(torch.OutOfMemoryError):
                scaler.step(rig.optimizer)
            scaler.update()
        return state_of(rig.model), guard

    faults = {3: "forward"}
    batches = make_batches(6, faults)
    state, guard = train(batches, guarded=True)
    guard.close()
    (incident,) = guard.incidents
    assert (incident.step, incident.diagnosis.lineno, incident.diagnosis.samples) == (
        3,
        line_of("forward culprit"),
        [2],
    )
    assert state == train(without(batches, faults), guarded=False)[0]


def test_a_guard_that_is_never_closed_keeps_nothing_alive():
    rig = make_rig(clip="norm").guarded().train(make_batches(3, {1: "input"}))
    model = weakref.ref(rig.model)
    del rig
    gc.collect()
    assert model() is None


def test_closing_the_last_guard_leaves_torch_as_it_was():
    gc.collect()
    before = torch.autograd.backward, torch.amp.GradScaler.step, lr_scheduler.LRScheduler.step, nn.Module.__call__
    rig = make_rig().guarded().train(make_batches(2))
    expected = state_of(rig.model)
    rig.one_line.close()
    assert (
        torch.autograd.backward,
        torch.amp.GradScaler.step,
        lr_scheduler.LRScheduler.step,
        nn.Module.__call__,
    ) == before
    assert state_of(rig.model) == expected


class TestNoFalseVerdicts:
    @pytest.mark.parametrize("scale", [2.0**16, 2.0**64])
    def test_mixed_precision_with_clipping_keeps_its_gradient_norm(self, scale):
        def norms(**settings):
            rig = make_rig(clip="norm", **settings).guarded(on_spike="skip").train(make_batches(6))
            assert rig.one_line.incidents == []
            return [row[2] for row in rig.one_line.state_dict()["readings"]]

        for found, expected in zip(norms(scale=scale), norms(), strict=True):
            # Where the scaled norm's square overflows, the clipped norm stands in.
            assert found == pytest.approx(expected, rel=1e-3) or (scale > 1e9 and found == pytest.approx(0.5, rel=1e-3))

    def test_a_loss_that_the_loop_has_thrown_away_is_forgotten(self):
        model, optimizer = linear()
        guard = Guard(model, optimizer, directory=None)
        for x in (1.0, math.nan, 1.0):
            optimizer.zero_grad(set_to_none=False)
            (loss := model(torch.full((4,), x))).backward()
            if loss.isfinite():
                optimizer.step()
        assert guard.incidents == []

    def test_a_buffer_spoiled_by_a_pass_that_the_loop_dropped_is_not_blamed_on_the_hardware(self):
        rig = make_rig().guarded()
        loss_fn(rig.model, make_batch(0, "input"))
        rig.train(make_batches(1))
        assert all_finite(rig.model)
        assert "hardware" not in str(rig.one_line.incidents[0])

    def test_a_checkpoint_loaded_after_a_validation_with_gradients_survives_a_skip(self):
        rig = make_rig().guarded()
        best = plain(rig.model.state_dict()), copy.deepcopy(rig.model.state_dict())
        rig.train(make_batches(2))
        loss_fn(rig.model.eval(), make_batch(0))
        rig.model.train().load_state_dict(best[1])
        assert plain(rig.train([make_batch(0, "input")]).model.state_dict()) == best[0]

    def test_an_error_is_not_withheld_from_an_optimizer_that_has_no_guard(self):
        model, optimizer = linear()
        with guard_of(model, optimizer), pytest.raises(RuntimeError, match="between 0 and 1"):
            step(
                optim.SGD(model.parameters()), F.binary_cross_entropy(model(torch.full((4,), math.nan)), torch.ones(1))
            )
        assert all_finite(model)

    def test_each_of_two_scaled_losses_is_checked(self):
        (model, optimizer), scaler = linear(), torch.amp.GradScaler("cpu")
        guard = guard_of(model, optimizer)
        (scaler.scale(model(torch.full((4,), math.nan))) + scaler.scale(model(torch.ones(4)))).backward()
        scaler.step(optimizer)
        assert guard.skipped

    def test_the_history_follows_the_optimizer_that_is_in_use(self):
        model, idle = linear()
        busy = optim.SGD(model.parameters())
        guard = guard_of(model, [idle, busy])
        for _ in range(3):
            step(busy, model(torch.ones(4)).square())
        assert len(guard.state_dict()["readings"]) == 2  # the third step is still open


def test_a_loss_with_no_lower_bound_is_not_blamed_on_the_learning_rate():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    optimizer = optim.SGD(model.parameters(), lr=0.05)
    with pytest.raises(TrainingDiverged) as caught, Guard(model, optimizer, directory=None):  # noqa: PT012
        for _ in range(1000):
            step(optimizer, -model(torch.randn(16, 4)).abs().mean() * 8)
    assert caught.value.incident.root_cause.kind == "growth"
