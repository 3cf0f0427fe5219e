import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.cases.loading import FAULTS, HEALTHY, Case

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def unwritten_memory_is_nan():
    """Make sure of what otherwise happens by chance: scratch memory that holds NaN."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("path", FAULTS, ids=lambda path: path.stem)
def test_a_fault_is_explained(path, caplog):
    case = Case(path)
    found = case.diagnose()
    expected = {field: value for field, value in case.expected.items() if field != "op"}
    assert {field: getattr(found, field) for field in expected} == expected
    if "op" in case.expected:
        assert case.accepts_op(found.op), found.op
    if case.culprit:
        assert (Path(found.filename), found.lineno) == (path, case.culprit)
    assert found.reproduced
    assert found.hint
    assert "Tracing failed" not in caplog.text


@pytest.mark.parametrize("path", HEALTHY, ids=lambda path: path.stem)
def test_a_healthy_step_raises_no_alarm(path, caplog):
    assert Case(path).diagnose() is None
    assert "Tracing failed" not in caplog.text


def test_the_sample_cases_are_all_right(shared):
    score = subprocess.run([sys.executable, shared / "cases" / "score.py"], capture_output=True, text=True)
    assert score.returncode == 0, score.stdout
