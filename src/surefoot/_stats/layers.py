"""Keeps a bounded history of each parameter's norms and movement, sampled so that it costs little."""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import accumulate, chain
from operator import attrgetter

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from surefoot._compat import foreach
from surefoot._records import LayerHistory
from surefoot._tensors.layouts import PLAIN_TYPES, REDUCIBLE, local, real_values

Column = NDArray[np.float64]

# Samples are dense at the start of a run and while the loss is rising. None is saved in a checkpoint.
_MOST_SAMPLES = 96
_MOST_LAYERS = 48
# A prime, so that the samples do not always fall on the same phase of a loop that alternates between tasks.
_LONGEST_GAP = 61
_SHORT_GAP, _MOST_EARLY_SAMPLES, _STEPS_PER_EARLY_SAMPLE = 2, 20, 150
_ELEMENTS_FOLLOWED = 32
_COLUMNS = 9
#: A disagreement between ranks that is more than the rounding of their mean.
DRIFT = 1e-4


@dataclass(frozen=True)
class LayerSample:
    """The parameters just before one update. Each column has a value for each parameter, the same on all ranks."""

    step: int
    #: The updates since the previous sample, and the sum of their learning rates.
    updates: int
    lr_sum: float
    has_grad: NDArray[np.bool_]
    #: Whether the gradient was added to that of the previous update.
    uncleared: NDArray[np.bool_]
    grad_norm: Column
    weight_norm: Column
    #: Of a few elements: their root mean square, that of their change since the previous sample, and the share
    #: of them that changed at all.
    size: Column
    change: Column
    moved: Column
    #: How far the ranks' values were from each other at the previous sample, relative to their size.
    disagreement: Column


class LayerMonitor:
    """Samples a list of parameters: at every update at the start and in trouble, and otherwise rarely."""

    def __init__(self, ranks: int, device: torch.device) -> None:
        self._ranks, self._device = ranks, device
        self.names: list[str] = []
        self.parameters: list[Tensor] = []
        self.samples: deque[LayerSample] = deque(maxlen=_MOST_SAMPLES)
        self._age = self._dense_until = self._updates = 0
        #: The steps until the next sample. It is due at 0.
        self.wait = 0
        #: How many have been applied in all.
        self.updates = 0
        self._lr_sum = 0.0
        self._allowance: float = _MOST_EARLY_SAMPLES
        self.samples_since_restart = 0
        #: By parameter id, the squared norms of gradients that are gone by the time of a sample.
        self.used_gradients: dict[int, float] = {}
        self._elements: Tensor | None = None
        self._shared_sums: Column | None = None
        #: The gradients at the start of this update's latest backward pass, and which were non-zero at every start.
        self._left: tuple[list[Tensor | None], Tensor] | None = None

    @property
    def is_sampled_twice_unchanged(self) -> bool:
        """Whether no update has been applied since the last two samples, so that another would show nothing new."""
        return len(self.samples) > 1 and not self._updates and not self.samples[-1].updates

    def follow(self, named: dict[str, Tensor]) -> None:
        """Set the parameters. The history starts again if their names have changed."""
        if list(named) != self.names:
            self.samples.clear()
            self._elements = self._shared_sums = self._left = None
        self.names, self.parameters = list(named), list(named.values())

    def restart(self) -> None:
        """Sample as at the start of a run, since the weights may have been replaced on purpose."""
        self._age = self.wait = self._dense_until = self.samples_since_restart = 0

    def sample_densely(self, steps: int) -> None:
        self.wait, self._dense_until = 0, self._age + steps

    def sample_soon(self) -> None:
        """Bring the next sample forward, as long as the allowance for that lasts. A noisy run uses it up."""
        if self.wait > _SHORT_GAP and self._allowance >= 1:
            self.wait, self._allowance = _SHORT_GAP, self._allowance - 1

    def backward_starting(self) -> None:
        """Note which gradients are still there. Only call it when a sample is due."""
        gradients = [parameter.grad for parameter in self.parameters]
        if gradients:
            left = _norms(gradients, self._device) > 0
            self._left = gradients, left if self._left is None else left & self._left[1]

    def blank(self) -> Tensor:
        """Return a slot that holds no measurement."""
        return torch.full((_COLUMNS * len(self.names),), math.nan, device=self._device)

    @torch.no_grad()
    def measure(self) -> Tensor:
        """Return this rank's slot, without a device sync. Its mean over the ranks goes to `add`."""
        if not self.parameters:
            return self.blank()
        device = self._device
        gradients, weights = [parameter.grad for parameter in self.parameters], _all_plain(self.parameters)
        elements = _followed_elements(weights, device)
        before = elements if self._elements is None else self._elements
        uncleared = apart = torch.zeros(len(weights), device=device)
        if self._left:
            same = [old is new for old, new in zip(self._left[0], gradients, strict=True)]
            uncleared = _to_device(same, device) * self._left[1]
        if self._shared_sums is not None:
            apart = before.sum(1) - _to_device(self._shared_sums.tolist(), device)
        self._elements, self._left = elements, None
        has_grad, squares = [gradient is not None for gradient in gradients], _norms(gradients, device).square()
        if self.used_gradients:
            used = _to_device([self.used_gradients.get(id(p), -1.0) for p in self.parameters], device)
            has_grad = [has or id(p) in self.used_gradients for has, p in zip(has_grad, self.parameters, strict=True)]
            squares = torch.where(used < 0, squares, used)
        columns = (
            _to_device(has_grad, device),
            uncleared,
            squares,
            _norms(weights, device).square(),
            elements.square().mean(1),
            (elements - before).nan_to_num(0.0).square().mean(1),  # a mask of infinities has not changed
            (elements != before).float().mean(1),
            apart.square(),
            elements.sum(1),
        )
        return torch.cat(columns)

    def add(self, step: int, slot: Sequence[float], grad_norm: float | None) -> None:
        """Keep a sample. `grad_norm` is the total before clipping, to which the parameters' norms are scaled."""
        has_grad, uncleared, *squares, moved, apart, sums = np.array(slot, dtype=np.float64).reshape(_COLUMNS, -1)
        self.wait = 1 if self._age < self._dense_until else min(1 + self._age // 3, _LONGEST_GAP)
        if not len(has_grad) or np.isnan(has_grad).any():  # some rank could not measure
            return
        grads, weights, size, change = np.sqrt(squares)
        shards = np.sqrt([1 if local(p) is p else self._ranks for p in self.parameters]) if self._ranks > 1 else 1
        grads, weights = grads * shards, weights * shards
        with np.errstate(all="ignore"):
            if grad_norm and 0 < (scale := grad_norm / np.linalg.norm(grads)) < math.inf:
                grads *= scale
            apart = np.nan_to_num(np.sqrt(apart / _ELEMENTS_FOLLOWED) / size)
        self._shared_sums = sums if self._ranks > 1 else None
        flags = has_grad > 0, uncleared > 0
        self.samples.append(
            LayerSample(step, self._updates, self._lr_sum, *flags, grads, weights, size, change, moved, apart)
        )
        self._updates, self._lr_sum = 0, 0.0
        self.samples_since_restart += 1
        if apart.max() > DRIFT:  # it is known one sample late
            self.sample_soon()

    def count_step(self) -> None:
        """Count a step that has reached its update, whether or not that goes ahead."""
        self._age, self.wait = self._age + 1, max(self.wait - 1, 0)
        self._allowance = min(self._allowance + 1 / _STEPS_PER_EARLY_SAMPLE, _MOST_EARLY_SAMPLES)
        self._left = None

    def count_update(self, lr: float) -> None:
        self.updates += 1
        self._updates += 1
        self._lr_sum += lr


def layer_history(monitors: Iterable[LayerMonitor]) -> LayerHistory | None:
    """Sum the monitors' samples by module, into a record of bounded size."""
    sampled = [monitor for monitor in monitors if monitor.samples]
    if not sampled:
        return None
    steps = sorted({sample.step for monitor in sampled for sample in monitor.samples})[-_MOST_SAMPLES:]
    layer_of = _layers([name for monitor in sampled for name in monitor.names])
    layers = tuple(dict.fromkeys(layer_of.values()))
    # The squared norms of gradients and weights, and the number of tensors in each.
    sums = np.zeros((4, len(layers), len(steps)))
    for monitor in sampled:
        rows = [layers.index(layer_of[name]) for name in monitor.names]
        for sample in {sample.step: sample for sample in monitor.samples if sample.step >= steps[0]}.values():
            columns = sample.grad_norm**2, sample.weight_norm**2, sample.has_grad, np.ones(len(rows))
            for total, column in zip(sums, columns, strict=True):
                total[:, steps.index(sample.step)] += np.bincount(rows, column, len(layers))
    grad_norms, weight_norms = (
        tuple(tuple(row) for row in np.where(counts > 0, np.sqrt(squares).astype(object), None))
        for squares, counts in zip(sums[:2], sums[2:], strict=True)
    )
    return LayerHistory(steps=tuple(steps), layers=layers, grad_norms=grad_norms, weight_norms=weight_norms)


def _layers(names: list[str]) -> dict[str, str]:
    """Map each parameter to its module, or where those are too many, to one further up."""
    paths = [name.split(".")[:-1] or [name] for name in names]
    for depth in range(max(map(len, paths)), 0, -1):
        layers = [".".join(path[:depth]) for path in paths]
        if len(set(layers)) <= _MOST_LAYERS:
            break
    # Merging can go too far: a hundred blocks have only one parent. Runs of neighbours then share a row.
    if len(set(layers)) < _MOST_LAYERS // 8 and depth < max(map(len, paths)):
        layers = [".".join(path[: depth + 1]) for path in paths]
    distinct = list(dict.fromkeys(layers))
    run = math.ceil(len(distinct) / _MOST_LAYERS)
    first = {layer: distinct[index - index % run] for index, layer in enumerate(distinct)}
    return {name: first[layer] for name, layer in zip(names, layers, strict=True)}


def _all_plain(tensors: list[Tensor]) -> list[Tensor]:
    forms = set(map(attrgetter("__class__", "dtype", "layout"), tensors))
    are_plain = all(
        kind in PLAIN_TYPES and dtype in REDUCIBLE and layout is torch.strided for kind, dtype, layout in forms
    )
    return tensors if are_plain and all(map(Tensor.numel, tensors)) else list(map(_plain, tensors))


def _plain(tensor: Tensor) -> Tensor:
    """Return this rank's values as a strided, real tensor. A quantized or empty one counts as a single zero."""
    if type(tensor) not in PLAIN_TYPES or tensor.dtype not in REDUCIBLE or tensor.layout is not torch.strided:
        tensor = real_values(tensor)
        if type(tensor) not in PLAIN_TYPES or tensor.dtype not in REDUCIBLE:
            return _zero(tensor.device).view(1)
    return tensor if tensor.numel() else _zero(tensor.device).view(1)


@cache
def _zero(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.zeros(1, device=device)


def _followed_elements(weights: list[Tensor], device: torch.device) -> Tensor:
    """Return a row of evenly spaced elements for each tensor. They are views, so one kernel gathers them all."""
    dense = weights if all(map(Tensor.is_contiguous, weights)) else list(map(_in_memory_order, weights))
    views = list(map(Tensor.as_strided, dense, *zip(*map(_spacing, map(Tensor.numel, dense)), strict=True)))
    groups = foreach.group(views)
    ordered = list(chain.from_iterable(groups))
    starts = dict(zip(map(id, ordered), accumulate(map(Tensor.numel, ordered), initial=0), strict=False))
    places = torch.tensor([list(map(starts.get, map(id, views))), list(map(Tensor.numel, views))], device="cpu")
    # A tensor with fewer elements than a row repeats them.
    index = places[0, :, None] + torch.arange(_ELEMENTS_FOLLOWED, device="cpu") % places[1, :, None]
    joined = torch.cat([torch.cat(group).to(device, torch.float32) for group in groups])
    return joined[index.to(device, non_blocking=device.type != "mps")]


def _in_memory_order(tensor: Tensor) -> Tensor:
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).contiguous()


@lru_cache(maxsize=1024)
def _spacing(count: int) -> tuple[tuple[int], tuple[int]]:
    """Return a size and a stride. One that is coprime to the count visits a matrix's columns as well as its rows."""
    widest = max((count - 1) // (_ELEMENTS_FOLLOWED - 1), 1)
    return (min(count, _ELEMENTS_FOLLOWED),), (next(s for s in range(widest, 0, -1) if math.gcd(s, count) == 1),)


def _to_device(values: Sequence[float], device: torch.device) -> Tensor:
    # On MPS, a copy that does not block can read its source after that has been freed.
    return torch.tensor(values, dtype=torch.float32, device="cpu").to(device, non_blocking=device.type != "mps")


@torch.no_grad()
def _norms(tensors: Sequence[Tensor | None], device: torch.device) -> Tensor:
    """Return each tensor's norm in float32, and 0 for None."""
    present = [index for index, tensor in enumerate(tensors) if tensor is not None]
    values = _all_plain([tensor for tensor in tensors if tensor is not None])
    position = dict(zip(map(id, values), present, strict=True))
    norms = torch.zeros(len(tensors), device=device)
    for alike in foreach.group(values):
        wider = torch.float32 if alike[0].element_size() < 4 else None
        found = foreach.norms(alike, dtype=wider).to(device, torch.float32)
        if len(alike) == len(tensors):
            return found
        norms.index_copy_(0, _to_device([position[id(value)] for value in alike], device).long(), found)
    return norms
