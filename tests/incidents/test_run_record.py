"""The record of a whole run: its verdict, its file, and how it is shown."""

import gc
import json
import math
import multiprocessing
import os
import shutil
import signal
import time
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from pathlib import Path

import pytest
import torch
from torch import nn

import surefoot
from surefoot._auto import run_records
from surefoot._cli import main
from surefoot._guard import attach
from surefoot._incidents import Incident, live_record, to_json
from tests.auto.test_run import RUN, python, write
from tests.data.runs import shown

EXAMPLE = Path(__file__).with_name("example_record")
MARKUP = "<script>alert(1)</script>[bold]"
with_auto = pytest.mark.usefixtures("auto")


class Run:
    def __init__(self, lr=0.01):
        torch.manual_seed(0)
        self.model = nn.Linear(4, 1)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=lr)

    def train(self, steps, bad=()):
        """`bad` indexes the values, by step and sample, that are NaN."""
        batches = torch.randn(steps, 8, 4)
        for index in bad:
            batches[index] = math.nan
        for batch in batches:
            self.optimizer.zero_grad()
            self.model(batch).square().mean().backward()
            self.optimizer.step()
        return self

    def evaluate_on_nan(self):
        with torch.no_grad():
            self.model.eval()(torch.full((8, 4), math.nan))
        self.model.train()
        return self

    def guard(self, **options):
        return surefoot.Guard(self.model, self.optimizer, **options)


def runs(*keys):
    return [tuple(run[key] for key in keys) for run in shown()["runs"]]


def texts(capsys):
    assert main(["show", "incidents"]) == main(["report", "incidents"]) == 0
    return capsys.readouterr().out, Path("report.html").read_text()


def edit_example(**fields):
    (path,) = Path(shutil.copytree(EXAMPLE, "incidents")).iterdir()
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    return path


@with_auto
@pytest.mark.parametrize(
    ("bad", "expected"),
    [
        ([], ("healthy", 30, 0, 0)),
        ([(3, 5)], ("recovered", 30, 0, 1)),
        ([3], ("recovered", 29, 1, 0)),
        ([slice(5, None)], ("warned", 5, 25, 0)),
        ([slice(18, None)], ("warned", 18, 12, 0)),
        ([slice(None)], ("lost", 0, 30, 0)),
    ],
)
def test_auto_keeps_a_record_of_each_run(bad, expected):
    with surefoot.auto():
        Run().train(30, bad)
    assert runs("verdict", "updates", "skips", "dropped_samples") == [expected]
    assert runs("name", "steps", "has_ended") == [("Linear (SGD)", 30, True)]
    assert Path("incidents/.gitignore").exists()


@with_auto
def test_a_warning_and_a_short_run_without_an_update_are_not_healthy():
    with surefoot.auto():
        Run().train(3).evaluate_on_nan().train(3)
        Run().train(3, [slice(None)])
    (warned, why), lost = runs("verdict", "reason")
    assert (warned, "In an evaluation" in why) == ("warned", True)
    assert lost == ("lost", "No update was made.")


@with_auto
@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (MemoryError(), ("warned", "It ended with MemoryError.")),
        (KeyboardInterrupt(), ("warned", "It ended with KeyboardInterrupt.")),
        (SystemExit(2), ("warned", "It ended with exit code 2.")),
        (SystemExit(0), ("healthy", None)),
    ],
)
def test_a_run_that_crashes_is_not_healthy(error, expected):
    with suppress(type(error)), surefoot.auto():
        run = Run().train(5)
        raise error
    assert runs("verdict", "reason") == [expected]
    assert surefoot.all_finite(run.model)


@with_auto
def test_an_error_that_the_loop_catches_does_not_count():
    run = Run()
    with surefoot.auto(), run.guard() as guard:
        run.train(3)
        with suppress(ZeroDivisionError):
            guard.step(torch.ones(4), lambda *_: 1 / 0)
        run.train(3)
    assert runs("verdict") == [("healthy",)]


@pytest.mark.parametrize(
    ("action", "time", "verdict"),
    [("warn", "07:41:57", "warned"), ("stop", "07:41:57", "lost"), ("stop", "07:41:50", "recovered")],
)
def test_what_only_another_rank_has_seen_during_the_run_counts(action, time, verdict):
    edit_example()
    incident = Incident(step=3, kind="warning" if action == "warn" else "fault", action=action, message="", ranks=[1])
    Path("incidents/step-000003-rank1").mkdir()
    record = to_json(incident) | {"saved_at": f"2027-01-01T{time}.000000+00:00"}
    Path("incidents/step-000003-rank1/incident.json").write_text(json.dumps(record))
    assert runs("verdict") == [(verdict,)]


def test_a_guard_keeps_one_from_its_first_incident():
    run = Run()
    with run.guard(on_fault="skip"):
        run.train(5)
        assert not Path("incidents").exists()
        run.train(5, [2])
        assert runs("verdict", "outcome") == [("running", "recovered")]
    assert runs("verdict", "steps", "updates") == [("recovered", 10, 9)]


def test_a_stopped_run_is_lost_and_one_that_resumes_it_takes_its_place():
    run = Run()
    with pytest.raises(surefoot.TrainingDiverged), run.guard() as guard:
        run.train(5, [4])
    assert runs("verdict", "reason") == [("lost", guard.incidents[-1].message)]
    with run.guard() as resumed:
        resumed.load_state_dict(json.loads(json.dumps(guard.state_dict())))
        run.train(5)
    assert runs("verdict", "steps", "updates") == [("recovered", 10, 9)]


def test_a_rollback_undoes_a_divergence_and_a_warning_does_not():
    for policy in ("rollback", "warn"):
        run = Run(0.02)
        with run.guard(on_divergence=policy, snapshot_every=20):
            run.train(100)
            with torch.no_grad():
                run.model.weight.add_(50)
            run.optimizer.param_groups[0]["lr"] = 1e-5
            run.train(80)
    assert runs("verdict", "rollbacks") == [("recovered", 1), ("warned", 0)]


def test_a_guard_that_is_never_closed_ends_with_its_optimizer():
    run = Run()
    run.guard(on_fault="skip")
    run.train(5, [1])
    del run
    gc.collect()
    assert runs("verdict", "steps") == [("recovered", 5)]


def test_only_a_good_checkpoint_that_still_exists_is_named(capsys):
    run = Run()
    guard, controller = attach(run.model, run.optimizer, on_fault="skip")
    run.train(4, [1])
    for name, is_good in (("a.pt", True), ("b.pt", False)):
        Path(name).touch()
        controller.state.log.note_checkpoint(name, is_good=is_good)
    assert all("Last good checkpoint: a.pt, after 4 steps." in text for text in texts(capsys))
    os.unlink("a.pt")
    guard.close()
    assert runs("last_good_checkpoint") == [(None,)]


@with_auto
def test_it_is_written_seldom_and_shown_while_the_run_goes_on(monkeypatch, capsys):
    writes, write_run = [], live_record.write_run
    monkeypatch.setattr(live_record, "write_run", lambda *given: (writes.append(given), write_run(*given)))
    surefoot.auto()
    run = Run().train(300, [(step, 0) for step in range(100, 300, 4)])
    deadline = time.monotonic() + 60
    while runs("steps") != [(300,)] and time.monotonic() < deadline:
        time.sleep(0.2)
    assert runs("verdict", "steps", "dropped_samples") == [("running", 300, 50)]
    assert len(writes) < 8
    terminal, page = texts(capsys)
    assert terminal.startswith("Running, recovered so far: Linear (SGD)")
    assert page.index("Running, recovered so far") < page.index("applied without")
    assert all("50 of 2,400 rows dropped; 300 of 300 updates made." in text for text in (terminal, page))
    assert surefoot.all_finite(run.model)


def test_it_survives_a_kill_and_holds_none_of_the_arguments():
    write(
        "train.py",
        """
        import os, signal
        from tests.incidents.test_run_record import Run
        run = Run().train(5)
        os.kill(os.getpid(), signal.SIGKILL)
        """,
    )
    assert python(*RUN, "train.py", "--token", "s3cret").returncode == -signal.SIGKILL
    assert runs("verdict", "script", "is_silent") == [("running", "train.py", False)]
    assert "s3cret" not in str(shown())


def _trial_in_a_cycle():
    run = Run()
    run.itself = run
    run.train(3)


@with_auto
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_ends_its_own_run_and_not_that_of_its_parent():
    surefoot.auto()
    run = Run().train(5)
    (worker := multiprocessing.get_context("fork").Process(target=_trial_in_a_cycle)).start()
    worker.join()
    assert runs("verdict") == [("running",), ("healthy",)]
    assert surefoot.all_finite(run.model)


@with_auto
def test_very_many_healthy_runs_share_a_record(monkeypatch, capsys):
    monkeypatch.setattr(run_records, "_MAX_OWN_RECORDS", 2)
    with surefoot.auto():
        for number in range(8):
            Run().train(3, [1] * (number == 5))
    expected = [("healthy", 1, 3), ("healthy", 1, 3), ("healthy", 5, 15), ("recovered", 1, 3)]
    assert sorted(runs("verdict", "runs", "steps")) == expected
    assert all("Earlier runs" in text and "5 runs of Linear" in text for text in texts(capsys))


@with_auto
def test_a_run_that_is_not_guarded_has_a_record_that_says_so():
    surefoot.auto().summary.refuse("Net (SGD)", "it is captured in a CUDA graph.")
    assert runs("verdict", "reason") == [("warned", "It is not guarded: it is captured in a CUDA graph.")]


@with_auto
def test_a_folder_that_cannot_be_written_costs_one_warning(caplog):
    Path("incidents").touch()
    with surefoot.auto():
        Run().train(5)
    assert ["Could not write the run's record" in message for message in caplog.messages] == [True]


def test_an_empty_folder_says_that_no_run_is_recorded(capsys):
    Path("incidents").mkdir()
    assert all("No run is recorded here." in text for text in texts(capsys))


def test_version_1_opens_whole():
    (path,) = EXAMPLE.iterdir()
    (run,) = shown(str(EXAMPLE))["runs"]
    assert run.items() >= json.loads(path.read_text()).items()
    assert (run["verdict"], run["updates"], run["dropped_samples"], run["checkpoint_step"]) == ("recovered", 6, 1, 4)


def test_a_run_that_has_stopped_writing_is_not_called_running(capsys):
    then = datetime.now(timezone.utc) - timedelta(hours=9, minutes=1)
    edit_example(verdict="running", has_ended=False, written_at=then.isoformat(), name=f"{MARKUP}\x1b")
    terminal, page = texts(capsys)
    assert terminal.startswith(f"Unfinished, recovered so far: {MARKUP}\\x1b")
    assert MARKUP not in page
    assert all("9 hours ago" in text and "was killed or is suspended" in text for text in (terminal, page))


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"version": 2}, "format version 2, and this surefoot reads 1."), ({"steps": "many"}, "steps is not valid")],
)
def test_a_record_that_does_not_open_is_named(fields, message, capsys):
    path = edit_example(**fields)
    assert main(["show", "incidents"]) == 2
    error = capsys.readouterr().err
    assert f"Cannot open {path}: " in error
    assert message in error


def test_steps_are_counted_as_the_trainer_counts_them(capsys):
    run = Run()
    guard, controller = attach(run.model, run.optimizer, on_fault="skip")
    controller.run_started(0, run.model, first_number=1)
    run.train(9, [2, 3])
    assert [(each.step, each.directory.name) for each in guard.incidents] == [(2, "step-000003"), (3, "step-000004")]
    for text in texts(capsys):
        assert "Step 3 skipped" in text
        assert "The same fault at step 4" in text
        assert "step 2" not in text
