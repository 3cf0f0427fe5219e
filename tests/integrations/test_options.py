import pickle
import subprocess
import sys

import pytest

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
