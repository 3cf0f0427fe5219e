"""Sends CPU tensors down surefoot's accelerator branches, and counts what would be syncs there."""

import sys
from collections import Counter
from contextlib import contextmanager

import pytest
import torch

_READS = ("item", "tolist", "__float__", "__bool__", "__int__")


def _surefoot_caller():
    frame = sys._getframe(2)
    module = frame.f_globals.get("__name__", "")
    return f"{module}:{frame.f_lineno}" if module.startswith("surefoot") else None


@contextmanager
def as_accelerator():
    """Have `is_cpu` answer False, to surefoot alone."""

    def is_cpu(tensor):
        return (torch.compiler.is_compiling() or not _surefoot_caller()) and tensor.device.type == "cpu"

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "is_cpu", property(is_cpu))
        yield


@contextmanager
def counted_syncs():
    """Yield a count, by line of surefoot, of the values that it reads as if from an accelerator."""
    syncs = Counter()

    def counting(read):
        def counted(tensor):
            syncs.update(filter(None, [_surefoot_caller()]))
            return read(tensor)

        return counted

    with as_accelerator(), pytest.MonkeyPatch.context() as patch:
        for name in _READS:
            patch.setattr(torch.Tensor, name, counting(getattr(torch.Tensor, name)))
        yield syncs
