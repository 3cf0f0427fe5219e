"""What the tape still holds of a forward pass that no backward pass has followed."""

import math
from collections.abc import Callable

from torch import nn

from surefoot._recording.recording import Recording
from surefoot._recording.thread import local
from surefoot._tensors.scan import read


def last_loss() -> tuple[float, Recording] | None:
    """Return the last term of a loss that is not finite, or else the last of all, with its recording. Syncs."""
    if (thread := local.thread) is None:
        return None
    terms = [(call, term) for call in thread.tape.calls for term, _, _ in call.scalars]
    pairs = list(zip(read([term.reshape(()) for _, term in terms]), terms, strict=True))
    for value, (call, _) in reversed([pair for pair in pairs if not math.isfinite(pair[0])] or pairs):
        return value, thread.tape.capture_call(call)
    return None


def last_call_of(owns: Callable[[nn.Module], bool]) -> Recording | None:
    """Return the recording of the last call of a model."""
    if (thread := local.thread) is None:
        return None
    calls = (call for call in reversed(thread.tape.calls) if any(map(owns, call.modules)))
    return next(map(thread.tape.capture_call, calls), None)
