"""Reads the global generators of Python and NumPy only when they have been drawn from, which few loops do.

Reading their state costs as much as the rest of a small model's step. Comparing their memory costs almost nothing.
"""

import ctypes
import random
from collections.abc import Callable
from typing import Any

import numpy as np

from surefoot._compat.probing import Feature

# A Mersenne Twister has 624 words and a position.
_Twister = ctypes.c_char * (4 * 625)


def _memory(generator: Any) -> Any:
    """NumPy documents its address, but not what is there. In a `random.Random` it follows the object's header."""
    is_python = isinstance(generator, random.Random)
    return _Twister.from_address(id(generator) + object.__basicsize__ if is_python else generator.ctypes.state_address)


def _probe() -> None:
    ours, numpys = random.Random(0), np.random.MT19937(0)
    ours.random()
    numpys.random_raw()
    *words, position = ours.getstate()[1]
    expected = [position, *words], [*numpys.state["state"]["key"], numpys.state["state"]["pos"]]
    if [_memory(ours).raw, _memory(numpys).raw] != [np.array(each, dtype=np.uint32).tobytes() for each in expected]:
        raise ValueError("the layout of a Mersenne Twister")


TWISTER_BYTES = Feature(_probe, without="The RNG states of Python and NumPy are read at each step, which is slower.")
_PYTHON: Any = random.getstate.__self__  # type: ignore[attr-defined]
_bit_generator: Callable[[], Any] = np.random.get_bit_generator  # type: ignore[attr-defined]


class _Twisters:
    def __init__(self) -> None:
        self._generator: Any = None
        self._memories: tuple[Any, ...] = ()
        #: The memory of each, and its state then.
        self._python: tuple[object, Any] = None, None
        self.numpy: tuple[object, Any] = None, None

    def states(self) -> tuple[Any, Any]:
        """Return `random.getstate()` and NumPy's."""
        if (generator := _bit_generator()) is not self._generator:
            is_readable = type(generator) is np.random.MT19937 and TWISTER_BYTES.is_on
            self._generator, self._memories = generator, (_memory(_PYTHON), _memory(generator)) if is_readable else ()
        if not self._memories:
            return random.getstate(), np.random.get_state(legacy=False)
        if (now := (self._memories[0].raw, _PYTHON.gauss_next)) != (python := self._python)[0]:
            self._python = python = now, random.getstate()
        # A cached normal deviate is used without a draw.
        if (raw := self._memories[1].raw) != (numpy := self.numpy)[0] or numpy[1]["has_gauss"]:
            self.numpy = numpy = raw, np.random.get_state(legacy=False)
        return python[1], numpy[1]


twisters = _Twisters()
