"""Small training steps, each with the right diagnosis in `EXPECTED` (model-labelled); None is healthy.

A case's `build()` returns (model, optimizer, batch, loss_fn), and `# culprit` marks the line to blame.
"""

import re
import runpy
from pathlib import Path

import pytest

import surefoot
from tests.devices import DEVICE, STANDIN, built_on

FAULTS = sorted((Path(__file__).parent / "faults").glob("*.py"))
HEALTHY = sorted((Path(__file__).parent / "healthy").glob("*.py"))
_CPU_ONLY = {
    **dict.fromkeys(("checkpointed_sigmoid_by_hand", "dropout_empties_a_sample"), "it needs the CPU's random numbers"),
    **dict.fromkeys(("numpy_batch", "packed_sequences", "nan_padding_packed_away"), "a part must be built on the CPU"),
}


def raises(path):
    """Return whether a case's step ends in an error, because something in it rejects the bad value."""
    return "rejects" in path.stem


def skip_unless_it_runs_here(path):
    if DEVICE != "cpu" and path.stem in _CPU_ONLY:
        pytest.skip(_CPU_ONLY[path.stem])
    if STANDIN and "sparse" in path.stem:
        pytest.skip("the stand-in has no sparse tensors")


class Case:
    def __init__(self, path):
        skip_unless_it_runs_here(path)
        with built_on(DEVICE):
            namespace = runpy.run_path(str(path))
        self.path, self.expected, self.build = path, namespace["EXPECTED"], namespace["build"]
        lines = enumerate(path.read_text().splitlines(), start=1)
        self.culprit = next((number for number, text in lines if text.endswith("# culprit")), None)

    @classmethod
    def named(cls, name):
        return cls(next(path for path in FAULTS + HEALTHY if path.stem == name))

    def diagnose(self):
        with built_on(DEVICE):
            model, optimizer, batch, loss_fn = self.build()
            return surefoot.diagnose(model, batch, loss_fn, optimizer=optimizer)

    def accepts_op(self, op):
        """Return whether a name is the expected operation's, or that of its first or second derivative."""
        name = re.sub(r"(Backward\d*)+$", "", str(op).rpartition(" of ")[2]).lower().replace("_", "")
        return name in [expected.replace("_", "") for expected in self.expected["op"]]
