"""Whether a loop goes from its backward pass to its update whatever the loss is. Only its source shows that."""

import ast
import sys
import traceback
from types import FrameType

from torch import Tensor

from surefoot._diagnosis.source import names_in, parsed, source_of
from surefoot._recording.frames import is_users

_TRAINERS = ("lightning.pytorch.", "pytorch_lightning.", "transformers.", "surefoot._trainer.", "surefoot._guard.loops")
_NAN_TESTS = {"isnan", "isinf", "isfinite"}


def updates_whatever_the_loss() -> bool:
    """Return whether the running call is followed by a call of `step`, with no test of a loss on the way."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__", "").startswith(_TRAINERS):
            return True
        if not is_users(frame.f_code.co_filename):
            continue
        last = max(end or 0 for _, _, end in frame.f_code.co_lines())
        nodes = ast.walk(parsed(source_of(frame.f_code.co_filename)))
        later = [node for node in nodes if isinstance(node, (ast.stmt, ast.expr)) and line <= node.lineno <= last]
        calls = (node for node in later if isinstance(node, ast.Call))
        steps = [call.lineno for call in calls if getattr(call.func, "attr", None) == "step"]
        on_the_way = [node for node in later if node.lineno <= min(steps, default=last)]
        if _tests_loss(frame, line, sorted(on_the_way, key=lambda node: node.lineno), has_step=bool(steps)):
            return False
        if steps:
            return True
    return False


def _tests_loss(frame: FrameType, line: int, nodes: list[ast.stmt | ast.expr], *, has_step: bool) -> bool:
    """A function that is given the loss, where no `step` follows, may be what makes the update."""
    values = frame.f_locals.items()
    losses = {
        name for name, value in values if isinstance(value, dict) or (type(value) is Tensor and value.numel() == 1)
    }
    losses |= _NAN_TESTS

    def has_loss(node: ast.AST) -> bool:
        return any(name in losses or "loss" in name.lower() for name in names_in(node))

    for node in nodes:
        match node:
            case ast.If(test=test) | ast.While(test=test) | ast.Assert(test=test) | ast.IfExp(test=test):
                if has_loss(test):
                    return True
            case ast.BoolOp() | ast.Call() if node.lineno > line and has_loss(node):
                if isinstance(node, ast.BoolOp) or not has_step:
                    return True
            case ast.Assign(value=value) | ast.AugAssign(value=value) if node.lineno == line or has_loss(value):
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                losses |= set().union(*map(names_in, targets)) - {"self"}
    return False
