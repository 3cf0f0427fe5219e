"""A repeat of a fault costs little on disk, and says which weights it is replayed on."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

from surefoot import Guard, RootCause, load_incidents
from surefoot._auto.summary import Summary
from surefoot._incidents import IncidentStore
from surefoot._records import Verdicts
from tests.data.runs import shown
from tests.incidents.builders import files_of, on_row, scene
from tests.incidents.test_log import new_log


def loss_fn(model, x):
    return model(x / x.sum(1, keepdim=True)).square().mean()


def run(*are_bad):
    """Return the saved incidents, and the weights at the first."""
    model, weights = nn.Linear(3, 1), []
    with Guard(model, torch.optim.SGD(model.parameters(), lr=0.1), on_fault="skip", max_skip_share=1) as guard:
        for is_bad in are_bad:
            x = torch.rand(4, 3)
            x[2] *= not is_bad
            weights += [model.weight.tolist()] * is_bad
            guard.step(x, loss_fn)
    return load_incidents("incidents"), weights[0]


def weights_in_replay(incident, model):
    seen = []
    assert incident.replay(model, lambda model, x: seen.append(model.weight.tolist()) or loss_fn(model, x)).op == "div"
    return seen[0]


def test_repeats_are_replayed_on_the_weights_of_the_first_with_a_warning_if_theirs_differed(caplog):
    (first, same, later), weights = run(False, True, True, False, True)
    assert files_of(first) - {"weights"} == files_of(same) == files_of(later) == {"incident", "setup", "batch"}
    caplog.clear()
    assert weights_in_replay(same, nn.Linear(3, 1)) == weights
    assert not caplog.messages
    assert weights_in_replay(later, nn.Linear(3, 1)) == weights
    assert caplog.messages[0].startswith("Step 4 repeats the fault of step 1, so its own weights were not saved.")


@pytest.mark.parametrize("is_taken", [False, True], ids=["deleted", "taken by another run"])
def test_a_repeat_whose_first_is_gone_uses_the_models_weights_and_says_so(is_taken, caplog):
    (first, repeat), _ = run(False, True, True)
    shutil.rmtree(first.directory)
    if is_taken:
        run(False, True)
    model = nn.Linear(3, 1)
    assert weights_in_replay(repeat, model) == model.weight.tolist()
    assert f"It repeats step 1, whose weights are no longer in {first.directory}." in caplog.text


def test_another_fault_and_the_stop_have_their_own_weights_and_firsts_outlast_repeats():
    store, model = IncidentStore("incidents", max_incidents=4), nn.Linear(3, 2)
    faults = [on_row(1, step, "elsewhere" * (step == 4)) for step in range(9)] + [replace(on_row(1, 9), action="stop")]
    for fault in faults:
        store.save(fault, scene(model=model))
    assert [fault.step for fault in faults if fault.directory and "weights" in files_of(fault)] == [0, 4, 9]


def drop_in_each_step(log, steps):
    for step in steps:
        log.record(replace(on_row(step, step), action="drop", dropped=1), scene())
        log.counts["steps"], log.updates, log.rows_seen = step + 1, log.updates + 1, log.rows_seen + 64
    log.close()


def test_only_the_first_drops_get_a_folder_or_a_message_and_all_their_rows_are_listed(caplog):
    log = new_log()
    drop_in_each_step(log, range(30))
    assert [incident.step for incident in load_incidents("incidents")] == list(range(10))
    assert [row["index"] for row in shown()["bad_rows"]] == list(range(30))
    assert [text.count("\n") for text in caplog.messages[1:]] == [1] * 10
    assert caplog.messages[1].endswith("The same fault as at step 0, 2 times so far. This time: row 1.")
    assert (log.counts["dropped_samples"], log.counts["skips"]) == (30, 0)
    routine = replace(on_row(0), action="drop")
    assert not log.wants_capture(routine)
    assert log.wants_capture(replace(routine, root_cause=RootCause(kind="bad_data", evidence="", fix="")))


def test_many_drops_neither_swell_a_checkpoint_nor_push_out_a_rare_incident():
    log = new_log(directory=None)
    drop_in_each_step(log, range(600))
    log.record(replace(on_row(0, 600), action="rollback"))
    drop_in_each_step(log, range(601, 1800))
    state = log.state_dict()
    assert [record["step"] for record in state["incidents"]] == [600, *range(1700, 1800)]
    assert len(state["bad_rows"]) == state["counts"]["dropped_samples"] == 1799


def test_the_totals_go_on_after_a_resume_and_add_up_over_runs():
    first, resumed = new_log(), new_log()
    drop_in_each_step(first, range(2))
    resumed.load_state_dict(json.loads(json.dumps(first.state_dict())))
    drop_in_each_step(resumed, range(2, 5))
    assert shown()["totals"] == {"dropped_samples": 5, "rows_seen": 320, "updates": 5, "steps": 5}
    drop_in_each_step(new_log(), range(1))
    assert shown()["totals"] == {"dropped_samples": 6, "rows_seen": 384, "updates": 6, "steps": 6}


def test_a_healthy_run_of_a_guard_writes_nothing():
    log = new_log()
    log.counts["steps"] = log.updates = 30
    log.close()
    assert not Path("incidents").exists()


def test_the_summary_gives_the_totals_and_a_line_for_each_dataset():
    summary, log = Summary({}), new_log(directory=None)
    summary.add("Net", log, Verdicts())
    for name in ("a", "b", "a"):
        drop = replace(on_row(5), action="drop", dropped=1)
        drop.diagnosis = replace(drop.diagnosis, rows=(replace(drop.diagnosis.rows[0], dataset=name, id=f"{name}5"),))
        log.record(drop)
    log.counts["steps"] = log.updates = 30
    assert str(summary).splitlines() == [
        "surefoot: guarded Net for 30 steps: 3 rows dropped; 30 of 30 updates made.",
        "  Bad dataset rows: row 5 (id 'a5'), 2 times. Rows are counted in a.",
        "  Bad dataset rows: row 5 (id 'b5'), once. Rows are counted in b.",
        "surefoot: checked: NaN and infinity. Other mistakes would go unnoticed.",
    ]
    log.rows_seen = 1920
    assert "3 of 1,920 rows dropped; 30 of 30 updates made." in str(summary)
