import logging
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import surefoot
from surefoot import load_incidents
from surefoot._cli import main


def test_the_unguarded_run_dies_and_the_guarded_ones_name_the_line_and_learn(capsys, monkeypatch):
    pytest.importorskip("sklearn")
    from surefoot._cli.digits import BLANK_ROWS, Training

    monkeypatch.setenv("PYTHONPATH", str(Path(surefoot.__file__).parents[1]))
    assert main(["demo"]) == 0
    out = capsys.readouterr().out
    unguarded, under_run, with_one_line = map(float, re.findall(r"Test accuracy: ([\d.]+)%", out))
    assert unguarded < 20
    assert under_run == with_one_line >= 95
    assert "x = x / x.std(dim=1, keepdim=True)" in out
    assert len(out.splitlines()) <= 24
    assert logging.getLogger("surefoot").level == logging.NOTSET

    training = Training()
    blanks = [torch.where(scans.sum(dim=1) == 0)[0].tolist() for _ in range(10) for scans, _ in training.loader]
    faults = [incident for incident in load_incidents("incidents") if incident.kind == "fault"]
    assert [fault.step for fault in faults] == [step for step, rows in enumerate(blanks) if rows]
    assert f"for {len(blanks):,} steps: {len(faults)} skipped." in out
    assert f"Skipped {len(faults)} of {len(blanks):,} steps" in out
    assert faults[0].diagnosis.samples == blanks[faults[0].step]
    assert {row for fault in faults for row in fault.diagnosis.dataset_indices} == set(BLANK_ROWS)


def test_without_scikit_learn_it_says_what_to_install():
    code = """
import sys
sys.modules["sklearn"] = None
from surefoot._cli import main
sys.exit(main(["demo"]))
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 2
    assert 'pip install ".[demo]"' in result.stderr
