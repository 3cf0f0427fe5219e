"""fastai and Keras are tested each in a process of its own.

Importing fastai patches torch and pandas for good, and Keras takes its backend from the environment when imported.
"""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.devices import DEVICE

HERE = Path(__file__).parent


@pytest.mark.parametrize("framework", ["fastai", "keras"])
@pytest.mark.skipif(DEVICE != "cpu", reason="its runs are written for the CPU")
def test_the_framework_keeps_the_contract_and_passes_its_own_cases(framework, tmp_path):
    # Beside the pinned torch there is no torchvision, and so no fastai. `make test-newest` has it.
    if not find_spec(framework):
        pytest.skip(f"needs {framework}")
    files = HERE / "test_contract.py", HERE / "isolated" / f"{framework}_cases.py"
    variables = {"TEST_ISOLATED": framework, "KERAS_BACKEND": "torch", "KERAS_HOME": str(tmp_path)}
    variables |= {"KERAS_TORCH_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *map(str, files)]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-20_000:]
