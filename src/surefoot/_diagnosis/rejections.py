"""Finds the tensors over which an error was raised, since a check may meet a NaN before the loss does."""

import linecache
import re
import traceback
from pathlib import Path

from torch import Tensor

from surefoot._diagnosis.sites import public_name
from surefoot._tensors.dispatch import Call, is_dense, tensors_in

_SPEAKS_OF_NAN = re.compile(r"\b(nans?|infs?|infinity|(in|non)?finite)\b", re.IGNORECASE)


def rejected_tensors(error: Exception) -> list[tuple[str, Tensor]]:
    """Return the tensors that an error may be about, each named as in a sentence.

    An error that could have another cause is about none, so that a harmless NaN nearby does not hide it.
    """
    if not (stack := list(traceback.walk_tb(error.__traceback__))):
        return []
    frame, lineno = stack[-1]
    variables, is_explicit = frame.f_locals, bool(_SPEAKS_OF_NAN.search(str(error)))
    if call := next((outer.f_locals["self"] for outer, _ in stack if outer.f_code is Call.run.__code__), None):
        named = [(f"an argument of {public_name(call.op.name)}", tensor) for tensor in call.inputs()]
    elif Path(frame.f_code.co_filename).parent.name == "distributions":
        receiver = type(variables.get("self")).__name__
        named = [(f"an argument of {receiver}", tensor) for tensor in tensors_in(variables.get("value"))]
    else:
        line = linecache.getline(frame.f_code.co_filename, lineno)
        checked = re.findall(r"\w+", line) if isinstance(error, AssertionError) else []
        is_explicit |= bool(checked) and bool(re.search("isfinite|isinf", line))
        # The latest variable is the likeliest one to have been checked.
        names = [*checked, *reversed(list(variables))] if is_explicit else checked
        named = [(f"the variable {name}", tensor) for name in names for tensor in tensors_in(variables.get(name))]
    return [(what, tensor) for what, tensor in named if is_dense(tensor) and (is_explicit or tensor.isnan().any())]
