"""Tells values that lie in a mapped file, which the guard may copy but never hold.

While a view of an `mmap` is alive, closing it raises `BufferError`, or else leaves that view without its memory.
"""

import mmap
import os
import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor

# Of the flags that Linux has for a page: in memory, swapped out, and belonging to a file or shared.
_PRESENT, _SWAPPED, _FILE = 1 << 63, 1 << 62, 1 << 61


def is_mapped(values: Any) -> bool:
    """Take a tensor, an array, a memoryview or anything else."""
    if type(values) is Tensor:
        if not values.is_cpu or values.layout is not torch.strided or values.is_nested:
            return False
        storage = values.untyped_storage()
        is_foreign = not (storage.resizable() or storage.is_shared())
        return is_foreign and values.numel() > 0 and _may_be_of_a_file(values.data_ptr())
    while isinstance(values, (np.ndarray, memoryview)):
        values = values.obj if isinstance(values, memoryview) else values.base
    return isinstance(values, mmap.mmap) or (type(values) is Tensor and is_mapped(values))


def _may_be_of_a_file(address: int) -> bool:
    """A tensor does not say whose memory it has, and most that is not torch's is an ordinary NumPy array's."""
    try:
        pages = os.open("/proc/self/pagemap", os.O_RDONLY)
        try:
            flags = int.from_bytes(os.pread(pages, 8, address // mmap.PAGESIZE * 8), sys.byteorder)
        finally:
            os.close(pages)
    except OSError:
        return True
    return bool(flags & _FILE) or not flags & (_PRESENT | _SWAPPED)
