"""What a recording is made of: calls, and the values that pass between them.

References run only from a call to earlier ones, so a recording is freed as soon as it is dropped.
"""

import re
import weakref
from collections.abc import Callable
from enum import IntEnum, auto
from functools import lru_cache
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from surefoot._compat.interception import detached, version
from surefoot._compat.module_tables import child_table, parameter_table
from surefoot._compat.subclasses import dispatches_itself
from surefoot._recording.frames import Stack
from surefoot._state.rng import RNGState
from surefoot._tensors.mapped import is_mapped

#: A copy of this size costs little beside the step that uses it. A larger tensor is held as it is.
COPY_LIMIT = 4 * 2**20
#: A few recordings of earlier steps are kept, and each may keep alive a data set of this size.
LARGEST_OWN_DATA_SET = 16 * 2**20
_LARGEST_MAPPED_COPY = 64 * 2**20
_numbers = count()


class Kind(IntEnum):
    """What a function does, as far as recording it is concerned."""

    #: Reads a shape or a gradient, or runs a backward pass. It is not recorded.
    IGNORED = auto()
    #: Hands a tensor's values to Python or NumPy.
    EXPORT = auto()
    #: Takes a part of its first argument, which may be a whole data set.
    SELECT = auto()
    #: Makes a tensor of noise, or of values from Python or NumPy.
    SOURCE = auto()
    #: Copies or rearranges values without computing any.
    MOVE = auto()
    #: Puts given values into its first argument.
    ASSIGN = auto()
    #: Changes its first argument in another way.
    WRITE = auto()
    #: Waits for other ranks, so it must never be replayed.
    COLLECTIVE = auto()
    COMPUTE = auto()
    #: Runs any code, with the mode off: a module, a custom autograd Function or a compiled function.
    OPAQUE = auto()


_NAMES = {
    Kind.IGNORED: r"get (?!(data|m?[TH]|real|imag)$).*|set (?!requires_grad).*|size|dim|ndimension|numel|nelement"
    r"|_?is_\w+|stride|data_ptr|element_size|untyped_storage|backward|_set_grad_enabled"
    r"|_record_function.*"
    r"|__(len|hash|repr|format|bool|index|deepcopy|reduce_ex|setstate|dir)__",
    Kind.EXPORT: r"item|tolist|numpy|__(array|float|int|complex|dlpack)__",
    Kind.SELECT: r"__getitem__|index_select|narrow|select|unbind|split|chunk|tensor_split",
    Kind.SOURCE: r"(rand|randn|randint)(_like)?|tensor|as_tensor|asarray|new_tensor",
    Kind.MOVE: r"to|cuda|cpu|pin_memory|float|long|clone|contiguous|detach|get (data|T)|(un)?squeeze|view|reshape"
    r"|flatten|permute|transpose|t|stack|vstack|cat|concat|concatenate|pad_sequence",
    Kind.ASSIGN: r"__setitem__|(fill|zero|copy|index_put|masked_fill)_",
    Kind.WRITE: r"\w*[^_]_|__i(add|sub|mul|\w*div|mod|pow|and|x?or)__|set requires_grad|register_hook",
}
#: The names of the functions that cut a tensor off from its graph.
DETACHING = ("detach", "get data")
_RANDOM = re.compile(
    r"rand|dropout|normal_?$|uniform|bernoulli|multinomial|poisson|binomial|gumbel|exponential|geometric|cauchy"
    r"|standard_gamma|dirichlet|rrelu|fractional|attention|lowrank|lstm|gru|rnn"
)


def name_of(function: Any) -> str:
    """Return the name of a function, or of the property that it reads or sets."""
    name = getattr(function, "__name__", "")
    if name not in ("__get__", "__set__"):
        return name
    return ("set " if name == "__set__" else "get ") + getattr(function.__self__, "__name__", "")


@lru_cache(maxsize=4096)
def classify(function: Any) -> tuple[Kind, bool]:
    """Return the kind of a torch function, and whether it may draw random numbers."""
    name = name_of(function)
    if re.search("distributed|c10d", getattr(function, "__module__", None) or ""):
        return Kind.COLLECTIVE, False
    kind = next((kind for kind, names in _NAMES.items() if re.fullmatch(names, name)), Kind.COMPUTE)
    return kind, bool(_RANDOM.search(name))


class Value:
    """A tensor or an array: result number `index` of `call`, or without a call, one from outside."""

    #: The contents, where a replay may have to start from them.
    kept: Any = None
    is_copy = False
    version = nbytes = 0
    #: Whether it holds values from outside, or noise, that have only been selected, copied and rearranged.
    is_data = False
    #: For one from outside, the tensor itself, and whether the model computed it in an earlier step.
    original: "weakref.ref[Any] | None" = None
    is_carried = False
    #: For one that left `call` by another way than its result: its graph node's name, its output there, and
    #: the node's place in the call.
    node: tuple[tuple[str, int], int] | None = None

    def __init__(self, array: Any, call: "Call | None" = None, index: int = 0) -> None:
        self.call, self.index, self.dtype = call, index, array.dtype
        self.shape: tuple[int, ...] = () if getattr(array, "is_nested", False) else array.shape
        self.requires_grad: bool = getattr(array, "requires_grad", False)

    def keep(self, array: Any, limit: float) -> None:
        """Hold the contents without their autograd graph, as a copy if they are at most `limit` bytes, or mapped."""
        is_tensor = isinstance(array, Tensor)
        self.nbytes = array.numel() * array.element_size() if is_tensor else array.nbytes
        is_wrapper = is_tensor and type(array) is not Tensor and dispatches_itself(type(array))
        self.is_copy = self.nbytes <= limit and not is_wrapper
        if not self.is_copy and is_mapped(array):
            if self.nbytes > _LARGEST_MAPPED_COPY:
                raise ValueError("a part of a mapped file can be neither held nor copied")
            self.is_copy = True
        if not is_tensor:
            self.kept = array.copy() if self.is_copy else array
            return
        self.kept = array if is_wrapper and not array.requires_grad else detached(array, copy=self.is_copy)
        self.version = 0 if self.is_copy else version(self.kept)

    @property
    def is_overwritten(self) -> bool:
        """Whether the contents have changed since they were kept."""
        return not self.is_copy and isinstance(self.kept, Tensor) and version(self.kept) != self.version


def size_of(array: Any) -> int:
    """Return the bytes of a tensor or an array, as if it were dense."""
    return array.numel() * array.element_size() if isinstance(array, Tensor) else array.nbytes


class Call:
    """One call, with `Value`s in place of the tensors in its arguments. Parameters stand for themselves."""

    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any]
    #: The generators as the call found them, if it may draw from them.
    rng_state: RNGState | None = None
    generator_state: Tensor | None = None
    #: For a module, whether it was in training mode.
    training: bool | None = None
    #: Whether a computed value had left torch earlier in the step.
    follows_export = False
    #: Whether it, or anything that it depends on, ran a module or used a parameter.
    uses_model = False
    #: Whether that was a model in training, and not a transform or a frozen encoder that prepares data.
    uses_trained_model = False
    #: Whether it, or anything that it depends on, read a state that is carried from an earlier pass.
    uses_state = False
    #: Whether a loss is known to depend on it.
    is_needed = False
    #: Whether it, or anything that it depends on, holds a large data set or a model that no guard has.
    borrows = False
    #: The numbers of the graph nodes that it made with the mode off.
    nodes = range(0)
    _modules: tuple[Any, ...] = ()
    #: Those of its results that are terms of a loss, each with its index and its version.
    scalars: tuple[tuple[Tensor, int, int], ...] = ()
    #: Why a replay of it may differ.
    gap: str | None = None

    def __init__(self, function: Callable[..., Any], kind: Kind, stack: Stack, forward_pass: int, site: object) -> None:
        self._function: Any = function
        self.kind, self.stack, self.site = kind, stack, site
        self.number = next(_numbers)
        #: The earliest forward pass that it depends on.
        self.first_pass = forward_pass
        self.grad_enabled = torch.is_grad_enabled()
        #: The device types on which autocast is on, with their dtypes.
        self.autocast: dict[str, torch.dtype] = {}
        for name in filter(torch.is_autocast_enabled, device_types()):
            self.autocast[name] = torch.get_autocast_dtype(name)
        self.reads: list[Value] = []
        self.writes: list[Value] = []
        #: Calls that must come first although it takes none of their results, such as in-place writes.
        self.after: list[Call] = []

    @property
    def function(self) -> Any:
        return _strong(self._function)

    @property
    def modules(self) -> tuple[nn.Module, ...]:
        """The modules that it is known to call."""
        return self._modules and tuple(module for module in map(_strong, self._modules) if module is not None)

    def add_module(self, module: nn.Module, *, is_ours: bool) -> None:
        self._modules += (module,)
        self.borrows |= not is_ours and bool(child_table(module) or parameter_table(module))

    def hold_weakly(self, module: nn.Module) -> None:
        self._function, *modules = (weakref.ref(x) if x is module else x for x in (self._function, *self._modules))
        self._modules = tuple(modules)


def _strong(held: Any) -> Any:
    return held() if type(held) is weakref.ref else held


@lru_cache(maxsize=1)
def device_types() -> tuple[str, ...]:
    """Return the device types on which autocast may be in use."""
    built = {
        "cuda": torch.backends.cuda.is_built(),
        "mps": torch.backends.mps.is_built(),
        "xpu": torch.xpu.is_available(),
    }
    return "cpu", *(name for name, is_built in built.items() if is_built)


def ancestors(roots: list[Call], is_given: Callable[[Value], bool] = lambda value: False) -> list[Call]:
    """Return these calls and all that they need, in their original order, stopping at given values."""
    found: set[Call] = set()
    pending = list(roots)
    while pending:
        if (call := pending.pop()) not in found:
            found.add(call)
            pending += call.after
            pending += [value.call for value in call.reads if value.call and not is_given(value)]
    return sorted(found, key=lambda call: call.number)
