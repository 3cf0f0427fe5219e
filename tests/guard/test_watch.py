"""What a loop sees of the guard: replays, stops, limits and warnings."""

import gc
import logging
import math
import weakref

import pytest
import torch
from torch import nn, optim
from torch.utils._python_dispatch import _get_current_dispatch_mode

from surefoot import Guard, TrainingDiverged, all_finite, load_incidents
from tests.guard.rigs import Net, Rig, line_of, loss_fn, make_batch, make_batches, state_of, without


def test_stop_explains_the_fault_and_leaves_the_model_as_it_was():
    batches = make_batches(5, {3: "forward"})
    expected = Rig().train(batches[:3]).state()
    rig = Rig().guarded(on_fault="stop")
    with pytest.raises(TrainingDiverged) as caught:
        rig.train(batches)
    assert rig.state() == expected
    incident = caught.value.incident
    assert rig.guard.incidents == [incident]
    assert (incident.step, incident.kind, incident.action, incident.ranks) == (3, "fault", "stop", [0])
    assert str(caught.value).startswith("Training stopped at step 3: the loss is -inf. The model is unchanged.")


@pytest.mark.parametrize(("fault", "op", "module"), [("forward", "log", None), ("backward", "SqrtBackward0", "")])
def test_the_replay_names_the_operation_and_line(fault, op, module):
    (incident,) = Rig(clip="norm").guarded().train(make_batches(3, {1: fault})).guard.incidents
    found = incident.diagnosis
    assert (found.phase, found.op, found.module) == (fault, op, module)
    assert (found.filename.endswith("rigs.py"), found.lineno) == (True, line_of(f"{fault} culprit"))


def test_the_number_from_enumerate_is_not_part_of_the_batch():
    rig = Rig().guarded(directory="incidents").train(make_batches(2, {1: "input"}))
    assert (rig.guard.incidents[0].diagnosis.path, rig.guard.incidents[0].diagnosis.samples) == ("x", [2])
    assert load_incidents("incidents")[0].replay(Net(), loss_fn).samples == [2]


def test_each_item_is_yielded_once_and_each_fault_is_explained():
    rig = Rig().guarded(replays=2)
    guard, seen = rig.guard, []
    batches = make_batches(5, dict.fromkeys([1, 2, 3], "input"))
    rig.train(batches, lambda index: seen.append((index, guard.replaying, guard.skipped)))
    assert [(index, replaying) for index, replaying, _ in seen] == [(index, False) for index in range(5)]
    assert [index for index, _, skipped in seen if not skipped] == [0, 4]
    assert [(i.diagnosis.harm, i.diagnosis.samples) for i in guard.incidents] == [("the loss is NaN", [2])] * 3
    assert guard.counts == {
        "steps": 5,
        "faults": 3,
        "skips": 3,
        "rollbacks": 0,
        "dropped_samples": 0,
        "divergences": 0,
        "spikes": 0,
    }


@pytest.mark.parametrize("leave", ["break", "raise"])
def test_leaving_the_loop_at_a_fault_loses_nothing_and_leaves_no_tracing(leave):
    batches = make_batches(4, {1: "input"})
    expected = Rig().train(without(batches, [1])).state()
    rig = Rig().guarded()
    try:
        for batch in rig.guard.watch(batches):
            rig.backward(batch)
            rig.update()
            if rig.guard.skipped:
                if leave == "raise":
                    raise KeyboardInterrupt
                break
    except KeyboardInterrupt:
        assert leave == "raise"
    assert (_get_current_dispatch_mode(), torch.is_anomaly_enabled(), rig.guard.replaying) == (
        None,
        False,
        False,
    )
    assert [incident.step for incident in rig.guard.incidents] == [1]
    assert rig.train(batches[2:]).state() == expected


def test_an_iterator_that_is_let_go_late_does_not_disturb_the_next_loop():
    batches = make_batches(4, {0: "input"})
    expected = Rig().train(batches[1:]).state()
    rig = Rig().guarded()
    held = [iter(rig.guard.watch(batches))]
    rig.backward(next(held[0]))
    rig.update()
    assert rig.train(batches[1:], lambda _: held.clear()).state() == expected
    assert rig.guard.counts["steps"] == 4


def test_a_stop_that_a_break_cut_short_is_raised_by_the_next_loop():
    rig = Rig().guarded(on_fault="stop")
    for batch in rig.guard.watch([make_batch(0, "input")]):
        rig.backward(batch)
        rig.update()
        break
    with pytest.raises(TrainingDiverged):
        rig.train(make_batches(1))


def test_a_batch_that_the_loop_edits_is_replayed_as_it_arrived():
    model = nn.Linear(1, 1)
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    guard = Guard(model, optimizer, on_fault="skip")
    for batch in guard.watch([{"x": torch.tensor([[3.0], [level]])} for level in (2, 2, 1)]):
        optimizer.zero_grad()
        model(batch.pop("x").sub_(1).log()).sum().backward()
        optimizer.step()
    assert (guard.incidents[0].diagnosis.op, guard.incidents[0].diagnosis.samples) == ("log", [1])


def test_a_fault_that_does_not_come_back_is_not_blamed_on_the_hardware():
    rig, glitches = Rig().guarded(), [math.nan]
    rig.model.head.weight.register_hook(lambda gradient: gradient * glitches.pop() if glitches else None)
    found = rig.train(make_batches(2)).guard.incidents[0].diagnosis
    assert (found.reproduced, found.cause) == (False, None)
    assert "proves nothing" in found.hint
    assert found.harm == "the gradient of head.weight holds 24 NaN"


def train_with_metrics(rig, values):
    for kl in rig.guard.watch(values):
        rig.guard.observe(kl=kl)
        rig.backward(make_batch(0))
        rig.update()


def test_a_watched_metric_gets_one_warning_and_large_values_get_none():
    rig = Rig().guarded()
    train_with_metrics(rig, [torch.full((9,), 3e38), math.inf, math.nan, 7])
    assert [(i.step, i.action, i.diagnosis.harm) for i in rig.guard.incidents] == [(1, "warn", "the metric kl is +inf")]


def test_a_watched_metric_is_a_fault_under_stop():
    with pytest.raises(TrainingDiverged, match="step 1: the metric kl is NaN"):
        train_with_metrics(Rig().guarded(on_fault="stop"), [7, {"a": torch.tensor([1, math.nan])}])


def test_a_value_observed_after_the_update_is_reported_truthfully():
    rig = Rig().guarded(on_fault="stop", replays=0)
    with pytest.raises(TrainingDiverged, match="had been applied"):
        rig.train(make_batches(1), lambda _: rig.guard.observe(accuracy=math.nan))


def test_a_loss_is_checked_where_the_loop_never_steps_and_costs_no_other_batch():
    batches = make_batches(4, {1: "input"})

    def train(rig, batches):
        for batch in rig.guard.watch(batches):
            loss = loss_fn(rig.model, batch)
            rig.guard.observe(loss)
            if loss.isfinite():
                loss.backward()
                rig.update()
        return rig.state(), [incident.step for incident in rig.guard.incidents]

    expected, _ = train(Rig().guarded(), without(batches, [1]))
    assert train(Rig().guarded(), batches) == (expected, [1])


@pytest.mark.parametrize("is_cleared", [True, False])
def test_bad_gradients_that_the_data_leaves_over_are_a_fault_only_if_they_reach_an_update(is_cleared):
    rig = Rig(accumulate=2).guarded().train(make_batches(3, {2: "backward"}))
    if is_cleared:
        rig.optimizer.zero_grad()
    warning, *skips = rig.train(make_batches(4)).guard.incidents
    assert (warning.action, warning.diagnosis.op) == ("warn", "SqrtBackward0")
    assert [("had not been cleared" in str(each), each.root_cause) for each in skips] == [(True, None)] * (
        not is_cleared
    )
    assert all(parameter.isfinite().all() for parameter in rig.model.parameters())


@pytest.mark.parametrize(
    ("bad", "step", "reason"),
    [(range(2, 99), 12, "11 bad steps in a row"), (range(1, 99, 2), 51, "26 bad steps of the last 100")],
)
def test_too_many_skips_stop_the_run(bad, step, reason):
    rig = Rig().guarded(replays=0)
    with pytest.raises(TrainingDiverged, match=reason) as caught:
        rig.train(make_batches(99, dict.fromkeys(bad, "input")))
    assert caught.value.incident.step == step
    assert all_finite(rig.model)


def test_scattered_skips_do_not_add_up():
    rig = Rig().guarded(replays=0, on_divergence="ignore")
    assert rig.train(make_batches(200, dict.fromkeys(range(0, 200, 5), "input"))).guard.counts["skips"] == 40


def test_a_step_that_draws_its_own_bad_data_gets_past_it():
    batches = make_batches(30, {7: "input"})
    rig = Rig().guarded(replays=0)
    for _ in rig.guard.watch(range(60)):
        rig.backward(batches[torch.randint(30, ())])
        rig.update()
    assert rig.guard.counts["steps"] == 60 > rig.guard.counts["skips"] > 0


class TestDamage:
    def test_an_overflow_of_adams_second_moment_is_undone(self):
        def train(scales, guarded):
            rig = Rig(make_scheduler=None)
            rig = rig.guarded() if guarded else rig
            for scale in rig.guard.watch(scales) if guarded else scales:
                (loss_fn(rig.model, make_batch(0)) * scale).backward()
                rig.update()
            return rig.state(), rig.guard

        state, guard = train([1, 1e30, 1], guarded=True)
        assert state == train([1, 1], guarded=False)[0]
        assert (guard.incidents[0].action, guard.incidents[0].diagnosis.phase) == ("skip", "optimizer")

    def test_an_eps_that_underflows_in_float16_does_no_harm_and_is_named(self):
        model = nn.Embedding(9, 2).half()
        optimizer = optim.Adam(model.parameters())
        before = state_of(model, optimizer)
        with pytest.raises(TrainingDiverged, match="eps=1e-08 underflowed"):
            Guard(model, optimizer).step(torch.tensor([1]), lambda model, ids: model(ids).sum())
        assert state_of(model, optimizer) == before

    def test_an_infinite_rate_does_no_harm(self):
        rig = Rig().guarded().train(make_batches(2))
        rig.optimizer.param_groups[0]["lr"] = math.inf
        assert all_finite(rig.train(make_batches(1)).model)
        assert rig.guard.counts["skips"] == 1

    def test_damage_that_could_not_be_foreseen_stops_the_run_inside_the_step(self):
        class Faulty(optim.SGD):
            def step(self):
                self.param_groups[0]["params"][0].data[0] = math.nan

        rig = Rig(Faulty).guarded()
        with pytest.raises(TrainingDiverged, match=r"gain came out of the update with 1 NaN\. The state is damaged"):
            rig.train(make_batches(1), lambda _: pytest.fail("the step returned"))

    @pytest.mark.parametrize("optimizer", [optim.Adam, optim.Adamax])
    @pytest.mark.parametrize("target", ["parameter", "state"])
    def test_damage_in_memory_stops_the_run_in_the_next_step(self, optimizer, target):
        rig = Rig(optimizer).guarded().train(make_batches(3))
        bias = rig.model.head.bias
        (bias.data if target == "parameter" else rig.optimizer.state[bias]["exp_avg"])[0] = math.inf
        with pytest.raises(TrainingDiverged, match="The state is damaged") as caught:
            rig.train(make_batches(3))
        assert (caught.value.incident.step, caught.value.incident.diagnosis.tensor) == (3, "head.bias")


def test_a_failing_diagnosis_or_folder_does_not_end_the_run(tmp_path, caplog):
    (tmp_path / "taken").touch()
    rig, calls = Rig().guarded(directory="taken/incidents"), []

    def once_only(model, batch):
        calls.append(batch)
        if len(calls) > 1:
            raise RuntimeError("it runs only once")
        return loss_fn(model, batch)

    assert rig.guard.step(make_batch(0, "input"), once_only).isnan()
    assert [(i.action, i.diagnosis.harm, i.directory) for i in rig.guard.incidents] == [
        ("skip", "the loss is NaN", None)
    ]
    assert "could not be diagnosed" in caplog.text


def test_a_guard_that_never_sees_its_optimizer_says_so(caplog):
    rig = Rig()
    rig.guard = Guard(rig.model, optim.SGD(rig.model.parameters()))
    rig.train(make_batches(2)).train(make_batches(2))
    assert [record.levelno for record in caplog.records if "never seen" in record.message] == [logging.WARNING]
    assert "has not seen its optimizer step" in repr(rig.guard)


def test_a_healthy_run_logs_and_writes_nothing(caplog, tmp_path):
    rig = Rig().guarded(directory="incidents").train(make_batches(3))
    rig.guard.close()
    assert (caplog.text, list(tmp_path.iterdir())) == ("", [])


def test_an_update_outside_watch_is_still_withheld():
    rig = Rig().guarded(on_fault="stop")
    rig.backward(make_batch(0))
    rig.update()
    rig.backward(make_batch(1, "input"))
    with pytest.raises(TrainingDiverged):
        rig.update()
    assert all_finite([rig.model, rig.optimizer])


def test_close_lets_go_of_everything():
    rig = Rig().guarded().train(make_batches(1))
    controller = weakref.ref(rig.guard._controller)
    rig.guard.close()
    with pytest.raises(RuntimeError, match="closed"):
        rig.train(make_batches(1))
    rig.guard = None
    gc.collect()
    assert controller() is None
    assert not all_finite(rig.train(make_batches(1, {0: "input"})).model)


def test_a_newer_guard_replaces_the_older():
    rig = Rig().guarded(on_fault="stop").guarded(on_fault="skip")
    assert rig.train(make_batches(2, {0: "input"})).guard.counts["skips"] == 1


def test_watch_has_the_loaders_length_and_can_be_run_again():
    guard = Rig().guarded().guard
    watched = guard.watch([5, 6])
    assert (len(watched), list(watched), list(watched)) == (2, [5, 6], [5, 6])
    assert not hasattr(guard.watch(iter([])), "__len__")


def test_lazy_modules():
    model = nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d())
    guard = Guard(model, optim.Adam(model.parameters()), on_fault="rollback", directory=None)
    for x in (torch.randn(4, 3), torch.full((4, 3), math.nan)):
        guard.step(x, lambda model, x: model(x).sum())
    assert (guard.counts["skips"], all_finite(model)) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"on_fault": "ignore"}, "on_fault must be one of 'stop', 'skip', 'rollback', not 'ignore'"),
        ({"replays": -1}, "replays must be a whole number, at least 0"),
        ({"max_incidents": 2.5}, "max_incidents must be a whole number, at least 1"),
        ({"max_incident_bytes": True}, "max_incident_bytes must be a whole number, at least 1"),
        ({"save_batch": "no"}, "save_batch must be True or False"),
        ({"directory": 3}, "directory must be a path or None"),
        ({"max_skip_share": math.nan}, "max_skip_share must be from 0 to 1"),
        ({"snapshot_directory": "x"}, 'unless a policy is "rollback"'),
        ({"on_fault": "rollback", "max_snapshot_bytes": 9}, "one snapshot takes"),
        ({"model": nn.Linear(1, 1)}, "none of the model's parameters"),
        ({"model": "net"}, "model must be a torch.nn.Module"),
        ({"optimizer": optim.SGD}, "optimizer must be a torch.optim.Optimizer"),
        ({"scheduler": math.cos}, "scheduler must have state_dict"),
        ({"scheduler": Rig().scheduler}, "belongs to another optimizer"),
        ({"scaler": True}, "scaler must be"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    rig = Rig()
    with pytest.raises((TypeError, ValueError), match=message):
        Guard(**{"model": rig.model, "optimizer": rig.optimizer} | arguments)
