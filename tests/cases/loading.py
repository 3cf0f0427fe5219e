"""Small training steps, each with the right diagnosis in `EXPECTED` (model-labelled); None is healthy.

A case's `build()` returns (model, optimizer, batch, loss_fn), and `# culprit` marks the line to blame.
"""

import re
import runpy
from pathlib import Path

import surefoot
from tests.devices import DEVICE, built_on

FAULTS = sorted((Path(__file__).parent / "faults").glob("*.py"))
HEALTHY = sorted((Path(__file__).parent / "healthy").glob("*.py"))


def raises(path):
    """Return whether a case's step ends in an error, because something in it rejects the bad value."""
    return "rejects" in path.stem


class Case:
    def __init__(self, path):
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
