import inspect
import pickle
import subprocess
import sys

import pytest
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel

from surefoot import Guard
from surefoot.integrations import huggingface, lightning

both = pytest.mark.parametrize("framework", [lightning, huggingface], ids=["lightning", "huggingface"])


@both
def test_bad_options_are_refused_at_once(framework):
    with pytest.raises(ValueError, match="on_fault must be one of"):
        framework.GuardCallback(on_fault="ignore")
    with pytest.raises(TypeError, match=r"has no option 'on_nan'\. It takes on_fault"):
        framework.GuardCallback(on_nan="skip")
    with pytest.raises(TypeError, match="loss_fn must be a function"):
        framework.CheckGradients(loss_fn="loss")


@both
def test_callbacks_can_be_sent_to_a_spawned_process(framework):
    callbacks = [framework.GuardCallback(on_fault="skip"), framework.CheckGradients("test")]
    guard, check = pickle.loads(pickle.dumps(callbacks))
    assert (guard.incidents, list(check.modes)) == ([], ["test"])


@both
def test_the_signature_has_the_guards_options_and_defaults(framework):
    def options(function):
        parameters = inspect.signature(function).parameters.values()
        return {each.name: (each.annotation, each.default) for each in parameters if each.kind is each.KEYWORD_ONLY}

    found = ("scheduler", "scaler", "process_group")
    assert options(framework.GuardCallback) == {
        name: each for name, each in options(Guard).items() if name not in found
    }


def test_lightning_cli_takes_the_options_as_init_args(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    options = {"on_fault": "skip", "directory": "elsewhere"}
    callback = {"class_path": "surefoot.integrations.lightning.GuardCallback", "init_args": options}
    cli = LightningCLI(BoringModel, args={"trainer": {"callbacks": [callback], "max_steps": 1}}, run=False)
    guards = []
    cli.model.on_train_start = lambda: guards.append(repr(cli.trainer.callbacks[0].guard))
    cli.trainer.fit(cli.model)
    assert "on_fault='skip'" in guards[0]


def test_a_missing_extra_says_how_to_install_it():
    script = """
import sys
sys.modules["lightning"] = sys.modules["transformers"] = None
import surefoot.integrations
for name in ("lightning", "huggingface"):
    try:
        getattr(surefoot.integrations, name)
    except ImportError as error:
        print(error)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120, check=True)
    for_lightning, for_huggingface = result.stdout.splitlines()
    assert for_lightning.startswith("This needs lightning")
    assert for_lightning.endswith('pip install ".[lightning]"')
    assert for_huggingface.startswith("This needs transformers")
    assert for_huggingface.endswith('pip install ".[huggingface]"')
