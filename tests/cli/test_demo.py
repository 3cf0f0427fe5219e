import logging
import re
import subprocess
import sys

import pytest
import torch

from surefoot import load_incidents
from surefoot._cli import main


def test_the_unguarded_run_dies_and_the_guarded_one_names_the_line_and_learns(capsys):
    pytest.importorskip("sklearn")
    from surefoot._cli.digits import Training

    assert main(["demo"]) == 0
    out = capsys.readouterr().out
    unguarded, guarded = map(float, re.findall(r"Test accuracy: ([\d.]+)%", out))
    assert unguarded < 20
    assert guarded >= 95
    assert "return x / x.std(dim=1, keepdim=True)" in out
    assert len(out.splitlines()) <= 16
    assert logging.getLogger("surefoot").level == logging.NOTSET

    training = Training()
    blanks = [torch.where(scans.sum(dim=1) == 0)[0].tolist() for scans, _ in training.batches()]
    faults = [incident for incident in load_incidents("incidents") if incident.kind == "fault"]
    assert [fault.step for fault in faults] == [step for step, rows in enumerate(blanks) if rows]
    assert f"NaN from step {faults[0].step} on" in out
    assert f"Skipped {len(faults)} of {len(blanks):,} steps" in out
    assert faults[0].diagnosis.samples == blanks[faults[0].step]
    assert faults[-1].replay(training.model, training.loss).samples == blanks[faults[-1].step]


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
