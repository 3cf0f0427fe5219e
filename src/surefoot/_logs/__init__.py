"""Reads the runs in a training log, whichever tool wrote it, and says whether each one failed."""

from surefoot._logs.curve import Curve
from surefoot._logs.files import FORMATS, read_runs
from surefoot._logs.numpy_import import import_numpy
from surefoot._logs.verdict import Verdict, check_runs

__all__ = ["FORMATS", "Curve", "Verdict", "check_runs", "import_numpy", "read_runs"]
