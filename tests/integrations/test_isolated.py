"""fastai and Keras are tested in a process of their own.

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


@pytest.mark.skipif(not all(map(find_spec, ("fastai", "keras"))), reason="needs fastai and keras")
@pytest.mark.skipif(DEVICE != "cpu", reason="its runs are written for the CPU")
def test_fastai_and_keras_keep_the_contract_and_pass_their_own_cases(tmp_path):
    files = HERE / "test_contract.py", *sorted(HERE.glob("isolated/*_cases.py"))
    variables = {"TEST_ISOLATED": "1", "KERAS_BACKEND": "torch", "KERAS_HOME": str(tmp_path)}
    variables |= {"KERAS_TORCH_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *map(str, files)]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-20_000:]
