"""Imports NumPy so that a lack of memory is an exception.

NumPy's OpenBLAS ends the process with status 1 if it cannot get its buffers, and that status means a failed run.
"""

import mmap
import os
import sys

_NEEDED_BYTES = 128 * 2**20


def import_numpy() -> None:
    """Call it before importing a package that needs NumPy."""
    if "numpy" in sys.modules:
        return
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # each thread has a buffer
    try:
        mmap.mmap(-1, _NEEDED_BYTES).close()
    except OSError as error:
        raise MemoryError from error
    import numpy as np

    np.linalg.inv(np.eye(3))  # the last buffer is allocated on first use
