import io
import json
import math
import resource
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim import lr_scheduler

from surefoot import Guard, TrainingDiverged, all_finite, load_incidents
from surefoot._recovery.rollback import thin
from tests.devices import RNG_BYTES
from tests.guard.rigs import Rig, make_batches, seed_everything

ROLLBACK = {"on_fault": "rollback", "on_divergence": "rollback", "snapshot_every": 20, "rewarm_steps": 4}
BATCHES = make_batches(200)


@pytest.fixture(params=["memory", "disk"])
def options(request):
    return ROLLBACK | {"snapshot_directory": "snapshots" if request.param == "disk" else None}


def damage(rig, value=math.nan):
    rig.model.head.weight.data[0].fill_(value)


def actions(rig):
    return [(i.kind, i.action, i.restored_step) for i in rig.guard.incidents if i.kind in ("fault", "divergence")]


def rates_used(rig, batches):
    """AdamW calls `_init_group` inside each update."""
    used, start = [], rig.optimizer._init_group
    with mock.patch.object(
        rig.optimizer, "_init_group", lambda group, *rest: used.append(group["lr"]) or start(group, *rest)
    ):
        rig.train(batches)
    return used


def test_a_healthy_run_is_unchanged(options):
    assert Rig(scale=4.0).guarded(**options).train(BATCHES[:70]).state() == Rig(scale=4.0).train(BATCHES[:70]).state()


def test_damage_is_rolled_back_exactly_before_the_step_returns(options):
    expected = Rig(scale=4.0).train(BATCHES[:40]).state()
    rig = Rig(scale=4.0).guarded(directory="incidents", **options).train(BATCHES[:55])
    damage(rig)
    clean = []
    rig.train(BATCHES[:1], lambda _: clean.append(all_finite([rig.model, rig.optimizer])))
    assert (rig.state(), clean) == (expected, [True])
    assert actions(rig) == [("fault", "rollback", 40)]
    assert load_incidents("incidents")[-1].restored_step == 40


def test_faults_are_skipped_then_rolled_back_then_stop_the_run_in_a_good_state(options):
    rig = Rig().guarded(replays=0, max_consecutive_skips=1, max_rollbacks=2, **options).train(BATCHES[:75])
    with pytest.raises(TrainingDiverged, match="2 rollbacks did not cure it"):
        rig.train(make_batches(9, dict.fromkeys(range(9), "input")))
    assert [action[1:] for action in actions(rig)] == [
        *[("skip", None), ("rollback", 60)],
        *[("skip", None), ("rollback", 40)],
        *[("skip", None), ("stop", 40)],
    ]
    assert rig.state() == Rig().train(BATCHES[:40]).state()  # so training never wrote to the snapshot


@pytest.mark.parametrize(
    ("policy", "action"), [("warn", "warn"), ("stop", "stop"), ("rollback", "rollback"), ("ignore", None)]
)
def test_a_divergence_gets_its_policy(policy, action):
    rig = Rig().guarded(on_divergence=policy, snapshot_every=20).train(BATCHES[:95])
    damage(rig, 50.0)
    try:
        rig.train(BATCHES[95:140])
    except TrainingDiverged:
        assert policy == "stop"
    assert actions(rig) == ([("divergence", action, 80 if action == "rollback" else None)] if action else [])
    assert (rig.model.head.weight.max() < 10) == (policy == "rollback")


def test_resetting_the_detector_accepts_a_new_level():
    rig = Rig().guarded(on_divergence="stop").train(BATCHES[:95])
    damage(rig, 50.0)
    rig.guard.reset_detector()
    assert actions(rig.train(BATCHES[95:140])) == []


@pytest.mark.parametrize(
    "make_scheduler",
    [
        None,
        lambda o: lr_scheduler.ExponentialLR(o, 0.99),
        lambda o: lr_scheduler.LambdaLR(o, lambda n: 1 / (1 + n / 50)),
        lambda o: lr_scheduler.CosineAnnealingLR(o, 200),
    ],
)
def test_the_rate_warms_up_again_and_is_halved_when_trouble_returns(make_scheduler):
    scheduled = rates_used(Rig(make_scheduler=make_scheduler), BATCHES[:70])
    rig = Rig(make_scheduler=make_scheduler).guarded(**ROLLBACK).train(BATCHES[:55])
    for restored, scale in ((40, 1), (20, 0.5)):
        damage(rig)
        rig.train(BATCHES[:1])
        factors = [used / rate for used, rate in zip(rates_used(rig, BATCHES[:6]), scheduled[restored:], strict=False)]
        assert factors == pytest.approx([scale * warm for warm in (0.25, 0.5, 0.75, 1, 1, 1)])
        assert rig.guard.lr_scale == scale


def test_a_scheduler_that_jumps_far_too_high_is_capped_at_the_first_rollback():
    def jump(optimizer):
        return lr_scheduler.LambdaLR(optimizer, lambda n: 1 if n < 90 else 1000)

    rig = Rig(make_scheduler=jump).guarded(**ROLLBACK).train(BATCHES)
    assert [action for _, action, _ in actions(rig)] == ["rollback"]
    assert rates_used(rig, BATCHES[:1]) == pytest.approx([0.01])


def corrupt(batches):
    return [batch | {"weight": torch.full((8,), 1e38), "share": torch.full((8,), 1e3)} for batch in batches]


def test_a_run_of_bad_data_is_waited_out_without_using_up_tries_or_lowering_the_rate():
    rig = Rig().guarded(max_rollbacks=1, **ROLLBACK).train(BATCHES[:95] + corrupt(BATCHES[:80]) + BATCHES[:40])
    assert len(actions(rig)) > 3
    assert set(actions(rig)) == {("divergence", "rollback", 80)}
    assert rig.guard.lr_scale == 1


def test_bad_data_that_never_ends_stops_the_run():
    rig = Rig().guarded(max_rollbacks=2, **ROLLBACK).train(BATCHES[:95])
    with pytest.raises(TrainingDiverged, match="2 rollbacks did not cure it"):
        rig.train(corrupt(BATCHES + BATCHES))


def test_a_rising_schedule_is_capped_below_where_the_run_diverged_twice():
    def rising(optimizer):
        return lr_scheduler.LambdaLR(optimizer, lambda n: 1 + n / 200)

    rig = Rig(make_scheduler=rising).guarded(**ROLLBACK).train(BATCHES[:95])
    highest = rig.scheduler.get_last_lr()[0]
    for _ in range(2):
        damage(rig, 50.0)
        rig.train(BATCHES[:45])
    assert [action for _, action, _ in actions(rig)] == ["rollback"] * 2
    assert max(rates_used(rig, BATCHES)) == pytest.approx(highest / 3, rel=0.02)


def test_a_warm_up_is_not_taken_for_a_jump_of_the_rate():
    def warm_up(optimizer):
        return lr_scheduler.LambdaLR(optimizer, lambda n: min(1, (n + 1) / 150))

    rig = Rig(make_scheduler=warm_up).guarded(**ROLLBACK)
    for steps in (15, 90):
        damage(rig.train(BATCHES[:steps]))
        rig.train(BATCHES[:1])
    assert rates_used(rig.train(BATCHES), BATCHES[:1]) == pytest.approx([0.005])


def test_skips_with_no_update_between_them_do_not_lower_the_rate():
    rig = Rig().guarded(replays=0, max_consecutive_skips=1, **ROLLBACK).train(BATCHES[:75])
    rig.train(make_batches(6, dict.fromkeys(range(6), "input")) + BATCHES[:5])
    assert (rig.guard.counts["rollbacks"], rig.guard.lr_scale) == (3, 1)


def test_a_second_rollback_leaves_the_generators_to_draw_other_batches():
    rig, draws = Rig().guarded(**ROLLBACK).train(BATCHES[:5]), []
    for _ in range(2):
        damage(rig)
        rig.train(BATCHES[:1])
        draws.append(torch.rand(()).item())
    assert [restored for *_, restored in actions(rig)] == [0, 0]
    assert draws[0] != draws[1]


def test_a_rollback_does_not_undo_a_reset_of_the_detector():
    rig = Rig().guarded(**ROLLBACK).train(BATCHES[:95])
    rig.guard.reset_detector()
    damage(rig.train(corrupt(BATCHES[:3])))
    assert actions(rig.train(corrupt(BATCHES[:60]))) == [("fault", "rollback", 80)]


def test_snapshots_go_on_after_a_divergence_that_is_only_warned_of():
    rig = Rig().guarded(on_fault="rollback", snapshot_every=20).train(BATCHES[:95] + corrupt(BATCHES))
    damage(rig)
    assert actions(rig.train(BATCHES[:1]))[-1][2] > 200


def test_a_loop_that_is_not_watched_is_rolled_back_too():
    rig = Rig().guarded(**ROLLBACK)
    for step, batch in enumerate(BATCHES[:56]):
        if step == 55:
            damage(rig)
        rig.backward(batch)
        rig.update()
    assert actions(rig) == [("fault", "rollback", 40)]
    assert all_finite(rig.model)


def test_the_only_snapshot_is_not_replaced_by_a_damaged_one():
    rig = Rig().guarded(max_snapshot_bytes=20_000 + RNG_BYTES, **ROLLBACK).train(BATCHES[:20])
    damage(rig)
    assert actions(rig.train(BATCHES[:1])) == [("fault", "rollback", 0)]


def test_a_snapshot_that_holds_the_damage_is_passed_over():
    rig = Rig().guarded(**ROLLBACK).train(BATCHES[:39])
    rig.optimizer.state[rig.model.gain]["exp_avg_sq"].data.fill_(math.inf)  # only the periodic scan sees this
    rig.train(BATCHES[39:110])
    assert actions(rig) == [("fault", "rollback", 20)]
    assert all_finite(rig.optimizer)


def test_a_model_that_was_never_good_is_not_called_restored():
    rig = Rig().guarded(**ROLLBACK)
    damage(rig)
    with pytest.raises(TrainingDiverged, match=r"no good snapshot.*The state is damaged"):
        rig.train(BATCHES[:1])


def test_snapshots_keep_to_their_budget():
    rig = (
        Rig()
        .guarded(snapshot_directory="snapshots", max_snapshot_bytes=40_000 + 2 * RNG_BYTES, **ROLLBACK)
        .train(BATCHES[:101])
    )
    assert [path.name[:14] for path in sorted(Path("snapshots").iterdir())] == [
        "step-000000080",
        "step-000000100",
    ]
    assert actions(rig) == []


@given(count=st.integers(1, 300), room=st.integers(1, 6))
def test_thinning_keeps_the_newest_and_reaches_back(count, room):
    kept = []
    for step in range(count):
        kept = thin([*kept, step], room, every=1)
    assert len(kept) == min(count, room)
    assert kept[-min(room, 2) :] == list(range(count))[-min(room, 2) :]
    if room == 6:
        assert kept[0] <= max(count - 16, 0)


@pytest.mark.parametrize("inside_the_loop", [False, True])
def test_a_run_resumes_exactly_from_a_checkpoint_in_the_middle_of_a_recovery(inside_the_loop):
    options = ROLLBACK | {"snapshot_directory": "snapshots", "rewarm_steps": 30}
    file = io.BytesIO()

    def parts(rig):
        return [rig.model, rig.optimizer, rig.scheduler, rig.guard]

    def save(index=4):
        if index == 4:
            torch.save([part.state_dict() for part in parts(rig)], file)

    def go_on(rig):
        seed_everything(1)
        rig.train(BATCHES[:3])
        damage(rig)
        return (
            rig.train(BATCHES[:9]).state(),
            actions(rig),
            rig.guard.state_dict()["detector"],
            rig.guard.counts,
        )

    rig = Rig().guarded(**options).train(BATCHES[:55])
    damage(rig)
    rig.train(BATCHES[:5], save if inside_the_loop else None)
    if not inside_the_loop:
        save()
    expected = go_on(rig)

    resumed = Rig().guarded(**options)
    file.seek(0)
    for part, state in zip(parts(resumed), torch.load(file, weights_only=True), strict=True):
        part.load_state_dict(state)
    assert go_on(resumed) == expected


def test_the_state_is_json_and_another_version_is_refused():
    guard = Rig().guarded(**ROLLBACK).train(make_batches(3, {1: "input"})).guard
    state = json.loads(json.dumps(guard.state_dict()))
    fresh = Rig().guarded().guard
    fresh.load_state_dict(state)
    assert (fresh.counts, str(fresh.incidents[0])) == (guard.counts, str(guard.incidents[0]))
    with pytest.raises(ValueError, match="format version 9"):
        fresh.load_state_dict(state | {"version": 9})
    with pytest.raises(ValueError, match="not the state of a guard"):
        fresh.load_state_dict({"weight": 1})


class TestOnDisk:
    OPTIONS = ROLLBACK | {"snapshot_directory": "snapshots"}

    def test_a_new_process_carries_on_from_the_latest(self):
        assert Rig().guarded(**self.OPTIONS).guard.restore_latest() is None
        expected = Rig().guarded(**self.OPTIONS).train(BATCHES[:50]).state()
        rig = Rig().guarded(**self.OPTIONS)
        assert rig.guard.restore_latest() == 40
        assert rig.train(BATCHES[40:50]).state() == expected

    def test_an_earlier_runs_snapshots_are_not_overwritten_or_forced_on_another_model(self):
        Rig().guarded(**self.OPTIONS).train(BATCHES[:1])
        with pytest.raises(ValueError, match="holds the snapshots of an earlier run"):
            Rig().guarded(**self.OPTIONS).train(BATCHES[:1])
        other = torch.nn.Linear(1, 1)
        with pytest.raises(ValueError, match="of another run: bias is absent there"):
            Guard(other, torch.optim.SGD(other.parameters()), **self.OPTIONS).restore_latest()

    def test_a_schedule_may_compute_with_numpy(self):
        def rig():
            return Rig(make_scheduler=lambda o: lr_scheduler.LambdaLR(o, lambda n: np.cos(n / 99)))

        expected = rig().guarded(**self.OPTIONS).train(BATCHES[:25]).state()
        resumed = rig().guarded(**self.OPTIONS)
        assert resumed.guard.restore_latest() == 20
        assert resumed.train(BATCHES[20:25]).state() == expected

    def test_a_truncated_file_is_passed_over(self, caplog):
        Rig().guarded(**self.OPTIONS).train(BATCHES[:21])
        newest = max(Path("snapshots").iterdir())
        newest.write_bytes(newest.read_bytes()[:999])
        assert Rig().guarded(**self.OPTIONS).guard.restore_latest() == 0
        assert f"{newest.name} cannot be read" in caplog.text

    def test_a_full_disk_costs_a_warning_and_no_earlier_snapshot(self, caplog):
        rig = Rig().guarded(max_snapshot_bytes=20_000 + RNG_BYTES, **self.OPTIONS).train(BATCHES[:21])
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
        try:
            rig.train(BATCHES[:20])
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert "The snapshot of step 40 could not be written" in caplog.text
        assert Rig().guarded(**self.OPTIONS).guard.restore_latest() == 20

    def test_a_kill_during_a_write_leaves_a_usable_snapshot(self, request):
        options = self.OPTIONS | {"snapshot_every": 1, "max_snapshot_bytes": 20_000 + RNG_BYTES}
        script = f"from tests.guard.rigs import *; Rig().guarded(**{options}).train(make_batches(2000))"
        script = f"import sys; sys.path.insert(0, {str(request.config.rootpath)!r}); {script}"
        with subprocess.Popen([sys.executable, "-c", script]) as process:
            while not (any(Path().glob("snapshots/step-*[1-9]-*")) and any(Path().glob("snapshots/partial*"))):
                assert process.poll() is None
                time.sleep(0.001)
            process.kill()
        rig = Rig().guarded(**options)
        step = rig.guard.restore_latest()
        assert rig.state() == Rig().train(make_batches(step)).state()
