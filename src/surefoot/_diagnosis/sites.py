"""Where in the source an operation runs. Frames give the module too, so the model needs no hooks."""

import bisect
import contextlib
import linecache
import site
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import FrameType, SimpleNamespace
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from surefoot._compat import graph
from surefoot._compat.custom_functions import outside_functions
from surefoot._compat.python import qualified_name
from surefoot._records import Location
from surefoot._state.modules import without_fsdp

_PACKAGE = Path(__file__).resolve().parents[1]
_TORCH = Path(torch.__file__).resolve().parent
_INSTALLED = [*site.getsitepackages(), sysconfig.get_path("stdlib")]
# These pass calls along and compute nothing, so their lines explain nothing.
_PLUMBING = ("_ops.py", "_compile.py", "_dynamo", "_tensor.py", "_jit_internal.py", "overrides.py")
_PLUMBING_PATHS = [
    _PACKAGE,
    *(_TORCH / name for name in (*_PLUMBING, "autograd", "utils", "nn/modules/module.py")),
]
# What passes calls along in Keras and fastai, and Keras's layers, which are as torch's are. The first match holds.
_FRAMEWORKS: dict[str, Literal["torch", "plumbing"]] = {
    "/fastai/torch_core.py": "plumbing",
    "/keras/src/backend/": "plumbing",
    "/keras/src/ops/": "plumbing",
    "/keras/src/utils/": "plumbing",
    "/keras/src/layers/layer.py": "plumbing",
    "/keras/src/": "torch",
}
# A line that only starts a library's training loop, such as `trainer.train()`, says nothing about an operation.
_TRAINING_LOOPS = ("train", "fit", "partial_fit", "learn")


class Line(NamedTuple):
    """A line of source, whose text is looked up only if it is shown."""

    filename: str
    lineno: int
    function: str

    def locate(self) -> Location:
        return Location(*self, source=linecache.getline(self.filename, self.lineno).strip())


class Site(NamedTuple):
    """An operation's place. In a backward pass, that of the forward operation being differentiated."""

    op: str
    user: Line | None = None
    library: Line | None = None
    module: str | None = None
    is_derivative: bool = False
    #: The user's line inside a hand-written backward or a gradient hook.
    handwritten: Line | None = None

    @property
    def line(self) -> Line | None:
        """The line that says most: a library's model says more than its caller, and torch's layers less."""
        is_model = self.library and _owner(self.library.filename) == "library"
        return self.library if is_model else self.user or self.library


@cache
def _owner(filename: str) -> Literal["user", "library", "torch", "plumbing"]:
    if filename.startswith(("<frozen ", "<eval_with_key>")) or filename == contextlib.__file__:
        return "plumbing"
    path = Path(filename).resolve()
    if path.is_relative_to(_PACKAGE / "_cli"):
        return "user"
    if any(map(path.is_relative_to, _PLUMBING_PATHS)):
        return "plumbing"
    if path.is_relative_to(_TORCH):
        return "torch"
    in_library = any(path.is_relative_to(Path(root).resolve()) for root in _INSTALLED)
    if not (in_library or {"site-packages", "dist-packages"} & set(path.parts)):
        return "user"
    return next((owner for part, owner in _FRAMEWORKS.items() if part in path.as_posix()), "library")


def _frames() -> Iterator[FrameType]:
    """Yield the stack, innermost first, as far out as the start of the running backward pass if any."""
    frame: FrameType | None = sys._getframe(1)
    engine = graph.engine_code()
    while frame and frame.f_code is not engine:
        # A frame that held itself in a list would keep its callers' tensors alive until a collection.
        if frame.f_code.co_filename != __file__:
            yield frame
        frame = frame.f_back


def public_name(op: str) -> str:
    """Return a kernel's name as users know it: "softmax" for "_softmax"."""
    if op == "_to_copy":  # `.to`, `.half` and autocast alike; users meet this name in profiles
        return op
    if op == "lift_fresh":
        return "tensor"
    return op.lstrip("_").removeprefix("native_").removesuffix("_forward")


class Sites:
    """Finds the site of the running operation, and remembers that of each node of the graph."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = {id(module): without_fsdp(name) for name, module in model.named_modules()}
        self._counts = [graph.nodes_made()]
        self._sites: list[Site | None] = [None]

    def note_new_nodes(self, op: str) -> None:
        """Assign the nodes made since the last operation to the one that is running."""
        if (count := graph.nodes_made()) > self._counts[-1]:
            stack = list(_frames())
            if not torch.is_grad_enabled():  # a custom Function is one node, whose line is its call
                stack = outside_functions(stack)
            self._counts.append(count)
            self._sites.append(self._site(op, stack))

    def current(self, op: str) -> Site:
        """Return the site of the running operation."""
        return self._site(op, list(_frames()))

    def of_error(self, op: str, error: Exception) -> Site:
        """Return the site at which an error was raised."""
        stack: list[Any] = [
            SimpleNamespace(f_code=frame.f_code, f_locals=frame.f_locals, f_lineno=lineno)  # the frame has moved on
            for frame, lineno in traceback.walk_tb(error.__traceback__)
        ]
        return self._read(op, stack[::-1])

    def _site(self, op: str, stack: list[FrameType]) -> Site:
        here = self._read(public_name(op), stack)
        if (node := graph.running_node()) is None:
            return here
        index = bisect.bisect_right(self._counts, graph.node_number(node))
        forward = (self._sites[index] if index < len(self._sites) else None) or Site(here.op)
        if any(frame.f_code.co_filename == graph.CHECKPOINT_FILE for frame in stack):
            return here._replace(user=here.user or forward.user)  # the forward pass, recomputed
        name = graph.node_name(node)
        if name == "CopySlices":
            name = f"{forward.op.title()}Backward"
        if forward.is_derivative:
            name = f"{name} of {forward.op}"
        return forward._replace(op=name, is_derivative=True, handwritten=here.user)

    def _read(self, op: str, stack: list[FrameType]) -> Site:
        innermost: dict[str, Line] = {}
        module = None
        for frame in stack:
            code = frame.f_code
            if "user" not in innermost and (owner := _owner(code.co_filename)) not in innermost:
                innermost[owner] = Line(code.co_filename, frame.f_lineno, qualified_name(code))
            if module is None and code.co_argcount and code.co_varnames[0] == "self":
                module = self._modules.get(id(frame.f_locals.get("self")))
            is_loop = code.co_name in _TRAINING_LOOPS and _owner(code.co_filename) != "user"
            if is_loop or ("user" in innermost and module is not None):
                break
        # A model's line says more than the line of torch's layer that it calls.
        return Site(op, innermost.get("user"), innermost.get("library") or innermost.get("torch"), module)
