"""The guard's five promises, held against every entry point. States are compared bit for bit."""

import os
import warnings
from importlib import import_module

import pytest
import torch
from torch import nn

from surefoot import TrainingDiverged, all_finite, load_incidents
from surefoot._guard import diagnoser
from tests.guard.rigs import FAULTS, line_of, make_batches, without, without_samples
from tests.integrations.entry_points import ENTRY_POINTS, Model, failing_at

if framework := os.environ.get("TEST_ISOLATED"):  # see `test_isolated.py`
    ENTRY_POINTS = import_module(f"tests.integrations.isolated.{framework}_run").ENTRY_POINTS

SETTINGS = {
    "plain": {},
    "clipped": {"clip": 0.5},
    "accumulated": {"accumulate": 3, "clip": 0.5},
    "bf16": {"precision": "bf16"},
    "fp16": {"precision": "fp16", "clip": 0.5},
    "fp16-accumulated": {"precision": "fp16", "accumulate": 3},
}
ROLLBACK = {"on_fault": "rollback", "on_divergence": "rollback", "snapshot_every": 20}

every_entry_point = pytest.mark.parametrize("run", ENTRY_POINTS.values(), ids=ENTRY_POINTS)
every_setting = pytest.mark.parametrize(
    ("run", "settings"),
    [
        pytest.param(run, settings, id=f"{entry_point}-{name}")
        for entry_point, run in ENTRY_POINTS.items()
        for name, settings in SETTINGS.items()
        if name in (run.settings or SETTINGS)
    ],
)


def actions(run):
    return [(incident.step, incident.action) for incident in run.incidents]


@every_setting
def test_a_healthy_run_equals_the_unguarded_run(run, settings, recwarn):
    warnings.simplefilter("always")
    expected = run(**settings).train(make_batches(12)).state()
    usual_warnings = {str(warning.message) for warning in recwarn}
    guarded = run(guard=ROLLBACK | {"drop_samples": True}, **settings).train(make_batches(12))
    assert guarded.state() == expected
    assert not guarded.incidents
    assert {str(warning.message) for warning in recwarn} == usual_warnings


@every_entry_point
def test_a_scalers_overflows_are_left_to_it(run):
    settings = {"precision": "fp16", "scale": 2.0**21}
    expected = run(**settings).train(make_batches(10)).state()
    guarded = run(guard={}, **settings).train(make_batches(10))
    assert guarded.state() == expected
    assert guarded.scaler.get_scale() < 2.0**20
    assert not guarded.incidents


@every_setting
def test_after_skips_the_run_equals_one_that_never_saw_those_batches(run, settings):
    """The faults are in the first and the last step and, with accumulation, at every place in a window."""
    faults = {0: "input", 7: "buffer", 11: "forward", 13: "backward", 20: "input"}
    if settings.get("precision") == "fp16":
        del faults[13]  # to a scaler, bad gradients under a finite loss are an overflow
    batches, accumulate = make_batches(21, faults), settings.get("accumulate", 1)
    expected = run(**settings).train(without(batches, faults, accumulate)).state()
    guarded = run(guard={}, **settings).train(batches)
    assert guarded.state() == expected
    assert actions(guarded) == [(index // accumulate, "skip") for index in faults]
    assert [incident.diagnosis.samples for incident in guarded.incidents] == [[2]] * len(faults)


@every_setting
def test_after_drops_the_run_equals_one_whose_loader_had_left_out_those_rows(run, settings):
    """The first fault is dropped at its update, and later ones as their passes run."""
    first = "backward" if "clip" in settings or settings.get("precision") == "fp16" else "input"
    faults = {1: first, 3: "buffer", 6: "forward", 7: "input", 11: "backward"}
    skipped = [] if run.redoes_overflow or settings.get("precision") != "fp16" else [1]
    if skipped:  # so the first fault costs its step, and bad gradients under a finite loss are left to the scaler
        faults = {1: "input", 3: "buffer", 6: "forward", 7: "input"}
    batches, accumulate = make_batches(12, faults), settings.get("accumulate", 1)
    expected = run(**settings).train(without(without_samples(batches, faults), skipped)).state()
    guarded = run(guard={"drop_samples": True}, **settings).train(batches)
    steps = sorted({index // accumulate for index in faults})
    assert actions(guarded) == [(step, "skip" if step in skipped else "drop") for step in steps]
    assert guarded.state() == expected
    assert sum(incident.dropped for incident in guarded.incidents) == len(faults) - len(skipped)
    assert all(incident.diagnosis.samples == [2] for incident in guarded.incidents)


@every_entry_point
def test_a_fault_is_traced_to_its_line_and_sample_and_saved(run):
    faults = {1: "input", 2: "forward", 3: "backward"}
    guarded = run(guard={"directory": "incidents"}, clip=0.5).train(make_batches(5, faults))
    for incidents in guarded.incidents, load_incidents("incidents"):
        bad_input, forward, backward = (incident.diagnosis for incident in incidents)
        assert (bad_input.phase, bad_input.path.split(".")[-1], bad_input.samples) == ("input", "x", [2])
        assert (forward.phase, forward.op, forward.lineno) == ("forward", "log", line_of("forward culprit"))
        assert (backward.phase, backward.samples, backward.lineno) == ("backward", [2], line_of("backward culprit"))
        assert backward.module.endswith("net")


@pytest.mark.parametrize("fault", FAULTS)
@every_entry_point
def test_a_stop_raises_and_leaves_the_last_good_state(run, fault):
    expected = run(clip=0.5).train(make_batches(3)).state()
    guarded = run(guard={"on_fault": "stop"}, clip=0.5)
    with pytest.raises(TrainingDiverged, match="The model is unchanged") as caught:
        guarded.train(make_batches(6, {3: fault}))
    assert guarded.state() == expected
    assert guarded.incidents == [caught.value.incident]
    assert (caught.value.incident.step, caught.value.incident.diagnosis.samples) == (3, [2])


@every_setting
def test_the_model_is_clean_once_the_optimizer_has_stepped(run, settings):
    clean = []
    guarded = run(guard={}, after_update=lambda run: clean.append(all_finite([run.model, run.optimizer])), **settings)
    guarded.train(make_batches(9, {1: "buffer", 5: "input"}))
    assert clean == [True] * (9 // guarded.accumulate)


class WithHalfParameter(Model):
    """Its gradient is zero, so in float16, where `eps` rounds to zero, Adam divides 0 by 0."""

    def __init__(self):
        super().__init__()
        self.fragile = nn.Parameter(torch.ones(2, dtype=torch.float16))

    def forward(self, x, y, floor, level, weight, share):
        loss = super().forward(x, y, floor, level, weight, share)["loss"]
        return {"loss": loss + 0 * self.fragile.float().sum() if share[0] == 2 else loss}


@every_entry_point
def test_an_update_that_would_do_damage_is_prevented(run):
    batches = make_batches(5)
    batches[2]["share"][0] = 2
    assert not all_finite(run(make_model=WithHalfParameter).train(batches).model)
    expected = run(make_model=WithHalfParameter).train(without(batches, [2])).state()
    guarded = run(guard={}, make_model=WithHalfParameter).train(batches)
    assert guarded.state() == expected
    assert [(i.step, i.action, i.diagnosis.phase) for i in guarded.incidents] == [(2, "skip", "optimizer")]


@every_entry_point
def test_damage_that_cannot_be_undone_stops_the_run_in_that_step(run):
    guarded = run(guard={}, make_optimizer=failing_at(3))
    with pytest.raises(TrainingDiverged, match="The state is damaged"):
        guarded.train(make_batches(6))
    assert actions(guarded) == [(3, "stop")]


@pytest.mark.parametrize("precision", [None, "fp16"])
@every_entry_point
def test_damage_is_rolled_back_in_that_step(run, precision):
    batches, clean = make_batches(38), []
    expected = run(precision=precision, scale=2.0).train(batches[:20] + batches[35:]).state()
    guarded = run(
        guard=ROLLBACK | {"rewarm_steps": 0},
        precision=precision,
        scale=2.0,
        make_optimizer=failing_at(34),
        after_update=lambda run: clean.append(all_finite(run.model)),
    ).train(batches)
    assert [(i.step, i.action, i.restored_step) for i in guarded.incidents] == [(34, "rollback", 20)]
    assert guarded.state() == expected
    assert clean == [True] * 38


@every_entry_point
def test_a_divergence_is_rolled_back(run):
    def upset(run):
        if next(updates) == 70:
            run.model.net.head.weight.data.mul_(-30)

    updates = iter(range(1000))
    guarded = run(guard=ROLLBACK, after_update=upset).train(make_batches(130))
    assert [(i.kind, i.action) for i in guarded.incidents] == [("divergence", "rollback")]
    assert guarded.incidents[0].restored_step <= 70
    assert guarded.model.net.head.weight.abs().max() < 2


@every_entry_point
def test_a_failure_to_diagnose_or_to_write_changes_no_verdict(run, tmp_path, monkeypatch, caplog):
    def fail(*args, **kwargs):
        raise RuntimeError("a bug in the diagnosis")

    monkeypatch.setattr(diagnoser, "diagnose_step", fail)
    (tmp_path / "taken").touch()
    batches = make_batches(5, {2: "input"})
    expected = run().train(without(batches, [2])).state()
    guarded = run(guard={"directory": "taken/incidents"}).train(batches)
    assert guarded.state() == expected
    assert [(i.step, i.action, i.directory) for i in guarded.incidents] == [(2, "skip", None)]
    assert "a bug in the diagnosis" in caplog.text
    assert "taken" in caplog.text
