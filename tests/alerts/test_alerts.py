"""Alerts, against a real HTTP server on loopback and a real offline W&B run."""

import gc
import json
import logging
import math
import queue
import random
import threading
import weakref
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import surefoot
from surefoot._alerts import outbox
from surefoot._cli import main
from tests.auto.test_run import RUN, python, write
from tests.data.runs import rows, train
from tests.incidents.test_run_record import Run

pytestmark = pytest.mark.usefixtures("auto")

pytest.importorskip("apprise")

SECRET = "s3cretT0ken"


class Receiver(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"json://127.0.0.1:{self.server_port}/{SECRET}"
        self.messages, self.status, self.may_answer = queue.SimpleQueue(), 200, threading.Event()
        self.may_answer.set()

    def take_all(self):
        """Wait until everything has been sent."""
        for sender in outbox._senders.values():
            sender.finish()
            sender.process.wait()
        outbox._senders.clear()
        return [self.messages.get() for _ in range(self.messages.qsize())]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.messages.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.server.may_answer.wait()
        self.send_response(self.server.status)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def server():
    with Receiver() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def receiver(server, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield server
    server.status = 200
    server.may_answer.set()
    server.take_all()


def files():
    return b"".join(path.read_bytes() for path in Path().rglob("*") if path.is_file())


def test_on_incident_gets_each_incident_once_it_is_saved():
    run, seen = Run(), []
    with run.guard(on_fault="skip", on_incident=lambda each: seen.append((each, each.directory.exists()))) as guard:
        run.train(9, [2, 5])
    assert len(seen) == 2
    assert seen == [(incident, True) for incident in guard.incidents]


def test_a_function_that_raises_is_reported_once_and_ends_nothing(caplog):
    run = Run()
    with run.guard(on_fault="skip", on_incident=lambda _: 1 / 0) as guard:
        run.train(9, [2, 5])
    assert (guard.counts["steps"], guard.counts["skips"]) == (9, 2)
    assert caplog.text.count("ZeroDivisionError") == 1


def test_a_function_that_holds_the_model_does_not_keep_it_alive():
    def train_and_forget():
        run = Run()
        run.guard(on_fault="skip", on_incident=lambda _: run)
        return weakref.ref(run.train(3, [1]).model)

    model = train_and_forget()
    gc.collect()
    assert model() is None


def test_repeats_are_grouped_and_neither_the_row_nor_the_url_gets_out(receiver, caplog):
    caplog.set_level(logging.DEBUG)
    data = [row | {"id": f"patient-{n}", "text": "a private note"} for n, row in enumerate(rows())]
    guard = train(DataLoader(data, 4), epochs=12, notify=receiver.url)
    assert "patient-13" in str(guard.incidents[0])
    first, repeats = receiver.take_all()
    assert first["title"].startswith("surefoot: step skipped")
    for part in ("Step 3 skipped", "runs.py:", "dataset row 13", "surefoot show /", "Run: Regressor in"):
        assert part in first["message"]
    assert "has now happened 10 times" in repeats["message"]
    assert not any(word in str([first, repeats]) for word in ("patient", "private"))
    assert SECRET not in f"{caplog.text}{files()}{guard!r}{guard.state_dict()}{guard._controller.options}"


def test_a_warning_a_rollback_and_a_stop_are_each_told_in_order(receiver, monkeypatch):
    monkeypatch.setenv("SUREFOOT_NOTIFY", receiver.url)
    run = Run()
    options = {"on_fault": "rollback", "max_consecutive_skips": 1, "max_rollbacks": 1, "snapshot_every": 5}
    with pytest.raises(surefoot.TrainingDiverged), run.guard(**options):
        run.train(3).evaluate_on_nan().train(60, [slice(30, None)])
    told = [(each["title"].partition(" (")[0].removeprefix("surefoot: "), each["type"]) for each in receiver.take_all()]
    assert told[:3] == [("warning", "warning"), ("step skipped", "warning"), ("rolled back", "warning")]
    assert told[-1] == ("the run is lost", "failure")


def test_stops_that_the_loop_catches_are_grouped(receiver):
    run = Run()
    with run.guard(notify=receiver.url, directory=None, replays=0):
        for _ in range(8):
            with pytest.raises(surefoot.TrainingDiverged):
                run.train(2, [1])
    assert len(receiver.take_all()) == 2


def test_a_run_that_is_lost_again_is_told_of_again(receiver):
    with surefoot.auto(notify=receiver.url):
        run = Run().train(12, [slice(None)]).train(120)
        run.model.register_forward_hook(lambda *call: call[2] * math.nan)
        run.train(15)
    assert [each["type"] for each in receiver.take_all()].count("failure") == 2


def test_a_healthy_run_sends_nothing_and_starts_no_sender(receiver):
    run = Run()
    with run.guard(notify=[receiver.url]):
        run.train(30)
    assert (outbox._senders, receiver.take_all()) == ({}, [])


def test_a_receiver_that_hangs_and_then_fails_changes_nothing_in_the_run(receiver, caplog):
    def result(**options):
        run = Run()
        random.seed(0)
        with run.guard(on_fault="skip", **options):
            run.train(5, [2])
            if options:
                receiver.messages.get(timeout=60)  # and has had no answer
            run.train(20, range(10))
        return run.model.weight.tolist(), random.random(), torch.rand(1).item()

    receiver.status = 500
    receiver.may_answer.clear()
    assert result(notify=receiver.url) == result()
    receiver.may_answer.set()
    assert len(receiver.take_all()) == 1
    assert "An alert was not delivered" in caplog.text
    assert SECRET not in caplog.text


def test_a_sweep_of_lost_runs_does_not_flood_the_receiver(receiver):
    for _ in range(30):
        run = Run()
        with pytest.raises(surefoot.TrainingDiverged), run.guard(notify=receiver.url, directory=None, replays=0):
            run.train(1, [0])
    *first, rest = receiver.take_all()
    assert (len(first), rest["title"].endswith(", and 19 more")) == (10, True)


def test_a_url_that_apprise_does_not_know_is_refused_at_the_start_and_not_quoted(monkeypatch, capsys, caplog):
    url = f"nowhere://{SECRET}"
    monkeypatch.setenv("SUREFOOT_NOTIFY", url)
    with pytest.raises(ValueError, match="Apprise does not accept") as error:
        Run().guard(notify=url)
    with pytest.raises(ValueError, match="notify must be") as other:
        Run().guard(notify=[url, math.nan])
    Run().guard().close()
    assert "SUREFOOT_NOTIFY is set, but no alert will be sent" in caplog.text
    Path("train.py").touch()
    assert main(["run", "--notify", url, "train.py"]) == 2
    assert SECRET not in f"{error.value}{other.value}{capsys.readouterr()}{caplog.text}"


SCRIPT = """
    import logging, os, sys
    from tests.incidents.test_run_record import Run
    logging.basicConfig(level=logging.DEBUG)
    print(sys.argv, sys.orig_argv)
    run = Run().train(20, [slice(None)])
"""


def test_run_tells_of_a_lost_run_before_it_exits(receiver):
    write("train.py", SCRIPT)
    done = python(*RUN, "--notify", receiver.url, "train.py")
    assert done.returncode == 3
    assert receiver.take_all()[-1]["title"] == "surefoot: the run is lost"
    assert SECRET not in f"{done.stdout}{done.stderr}{files()}"


def test_preflight_sends_nothing(receiver, monkeypatch):
    monkeypatch.setenv("SUREFOOT_NOTIFY", receiver.url)
    write("train.py", SCRIPT)
    assert python("-m", "surefoot", "preflight", "train.py").returncode == 1
    assert receiver.take_all() == []


def test_an_active_wandb_run_gets_the_alerts(monkeypatch):
    pytest.importorskip("wandb")
    for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(Path.cwd()))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    source = """
        import random, wandb
        from tests.incidents.test_run_record import Run
        settings = wandb.Settings(console="off", x_disable_stats=True, x_disable_meta=True)
        with wandb.init(mode="offline", settings=settings):
            run, before = Run(), random.getstate()
            with run.guard(on_fault="skip"):
                run.train(9, [2, 5])
            assert random.getstate() == before
    """
    write("train.py", source)
    assert (done := python("train.py")).returncode == 0, done.stderr
    (log,) = Path().glob("wandb/offline-run-*/*.wandb")
    assert (log.read_bytes().count(b"surefoot: step skipped"), b"Step 2 skipped" in log.read_bytes()) == (1, True)
