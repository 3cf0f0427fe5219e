"""The callbacks pass `on_incident` and `notify` on to their guard, and write the URL, which is a secret, nowhere."""

import copy
import multiprocessing
import pickle
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from queue import Queue

import pytest
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.loggers import CSVLogger

from surefoot.integrations import lightning
from surefoot.integrations._callback import _SecretOptions
from tests.guard.rigs import make_batches
from tests.integrations.entry_points import HuggingFaceRun, LightningRun, as_loader

pytest.importorskip("apprise")

SECRET = "t0ps3cret"


@pytest.fixture
def receiver():
    """Yield the URL of a server on loopback, and the queue of what it is sent."""
    bodies = Queue()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"])).decode()
            self.send_response(200)
            self.end_headers()
            bodies.put(body)

        def log_message(self, *args):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"json://127.0.0.1:{server.server_port}/{SECRET}", bodies
        server.shutdown()


def files_with_the_secret():
    return [file for file in Path().rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()]


def with_huggingface(options, batches):
    settings = {"save_strategy": "steps", "save_steps": 2, "logging_steps": 1, "report_to": "tensorboard"}
    run = HuggingFaceRun(guard=options).train(batches, **settings)
    assert Path("output/checkpoint-2/training_args.bin").exists()
    return run


def with_lightning(options, batches):
    run = LightningRun(guard=options).build(logger=CSVLogger("logs"), enable_checkpointing=True)
    run.module.hparams["callback"] = copy.deepcopy(run.guarded)  # as `save_hyperparameters` keeps an argument
    run.module._log_hyperparams = True
    run.trainer.fit(run.module, as_loader(batches))
    assert list(Path().rglob("*.ckpt"))
    return run


@pytest.mark.parametrize("train", [with_huggingface, with_lightning])
def test_alerts_arrive_and_their_url_is_written_nowhere(train, receiver, caplog, capsys):
    (url, bodies), seen = receiver, []
    caplog.set_level("INFO")
    run = train({"notify": url, "on_incident": seen.append, "directory": "incidents"}, make_batches(3, {1: "input"}))
    assert files_with_the_secret() == []
    shown = [caplog.text, *capsys.readouterr(), repr(run.guarded), repr(vars(run.guarded._attachment))]
    assert SECRET not in "".join(shown)
    assert [(incident.step, incident.action) for incident in seen] == [(1, "skip")]
    assert "skipped" in bodies.get(timeout=30)


def test_lightning_cli_leaves_the_url_out_of_its_saved_config(receiver, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    url, _ = receiver
    callback = {"class_path": "surefoot.integrations.lightning.GuardCallback", "init_args": {"notify": url}}
    cli = LightningCLI(BoringModel, args={"trainer": {"callbacks": [callback], "max_steps": 1}}, run=False)
    cli.trainer.fit(cli.model)
    (config,) = Path().rglob("config.yaml")
    assert "GuardCallback" in config.read_text()
    assert files_with_the_secret() == []
    assert cli.config.trainer.callbacks[0].init_args.notify == url


def test_a_pickle_lacks_the_url_and_says_so_but_a_copy_has_it(receiver, caplog):
    url, _ = receiver
    callback = lightning.GuardCallback(notify=url)
    assert copy.deepcopy(callback)._attachment.options["notify"] == url
    assert SECRET.encode() not in (pickled := pickle.dumps(callback))
    assert pickle.loads(pickled)._attachment.options["notify"] is None
    assert "Set SUREFOOT_NOTIFY" in caplog.text


def test_a_spawned_process_gets_the_url():
    class Argument:
        """Unpickles as the URL alone, so that the process need not import torch."""

        def __reduce__(self):
            return str, (_SecretOptions(notify="a URL").__reduce__()[1][0]["notify"],)

    context = multiprocessing.get_context("spawn")
    queue = context.SimpleQueue()
    process = context.Process(target=queue.put, args=(Argument(),))
    process.start()
    process.join(60)
    assert (process.exitcode, queue.get()) == (0, "a URL")
