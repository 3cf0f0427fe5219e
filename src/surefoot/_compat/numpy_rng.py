"""Tells whether NumPy's global generator has been drawn from, at a thirtieth of the cost of reading its state."""

import ctypes

import numpy as np

from surefoot._compat.probing import Feature


def _bytes_of(generator: np.random.MT19937) -> bytes:
    # NumPy documents this address, but not what is there: 624 words and a position.
    return ctypes.string_at(generator.ctypes.state_address, 4 * 625)


def _probe() -> None:
    generator = np.random.MT19937(0)
    generator.random_raw()
    state = generator.state["state"]
    if _bytes_of(generator) != np.array([*state["key"], state["pos"]], dtype=np.uint32).tobytes():
        raise ValueError("the layout of MT19937's state")


TWISTER_BYTES = Feature(_probe, without="NumPy's RNG state is read whole at each step, which is slower.")


def twister_bytes() -> bytes | None:
    """Return bytes that change with every draw of random bits, or None if there is no quick way to get them."""
    generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
    return _bytes_of(generator) if type(generator) is np.random.MT19937 and TWISTER_BYTES.is_on else None
