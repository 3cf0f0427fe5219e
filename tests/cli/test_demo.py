import json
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
    unguarded, under_run, skipping, with_one_line = map(float, re.findall(r"Test accuracy: ([\d.]+)%", out))
    assert max(unguarded, skipping) < 20
    assert under_run == with_one_line >= 95
    assert "x = x / x.std(dim=1, keepdim=True)" in out
    assert len(out.splitlines()) <= 26
    assert logging.getLogger("surefoot").level == logging.NOTSET

    training = Training()
    blanks = [torch.where(scans.sum(dim=1) == 0)[0].tolist() for _ in range(20) for scans, _ in training.loader]
    steps, rows = len(blanks), 20 * len(training.loader.dataset)
    assert f"{sum(map(len, blanks))} of {rows:,} rows dropped; {steps} of {steps} updates made" in out
    assert all(fault.diagnosis.samples == blanks[fault.step] for fault in load_incidents("incidents"))
    assert main(["show", "incidents", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["bad_samples"] == {str(row): 20 for row in BLANK_ROWS}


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
