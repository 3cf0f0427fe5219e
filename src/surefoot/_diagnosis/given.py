"""The bad values that were there before the step began: in the batch, in the model, or elsewhere."""

import math
from collections.abc import Iterable, Iterator
from itertools import filterfalse

import numpy as np
import torch
from torch import Tensor, nn

from surefoot._diagnosis.axes import Along, SampleAxes, Tag
from surefoot._diagnosis.facts import Facts
from surefoot._diagnosis.layouts import Place
from surefoot._diagnosis.masks import may_be_mask, presume_mask
from surefoot._diagnosis.origins import Kind, Origin, Trail
from surefoot._diagnosis.stains import Stains, bad_elements
from surefoot._tensors.dispatch import dense_parts
from surefoot._tensors.scan import is_finite
from surefoot._tensors.summaries import summarize
from surefoot._tensors.trees import join


def _origin(kind: Kind, name: str | None, tensor: Tensor) -> Origin:
    summary = summarize(name or "", tensor)
    value = math.nan if summary.nan else math.inf if summary.posinf else -math.inf
    return Origin(kind, name=name, facts=Facts("", tensor.dtype, value, summary.bad, tensor.numel(), output=summary))


def _other_state(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from model.named_buffers()
    for prefix, module in model.named_modules():
        for name, value in vars(module).items():
            for tensor in value if isinstance(value, tuple) else [value]:  # an LSTM's state is a pair
                if isinstance(tensor, Tensor):
                    yield join(prefix, name), tensor


class Given:
    """Stains the tensors that a step starts from, and tags the samples in its batch."""

    def __init__(self, stains: Stains, axes: SampleAxes) -> None:
        self._stains, self._axes = stains, axes
        self._arrays: list[tuple[Trail, Tag]] = []
        #: The parameters whose infinity, a CRF's forbidden move or a frozen bound, is a fault only if it does harm.
        self.masking_parameters: set[str] = set()

    def note_model(self, model: nn.Module) -> None:
        """Stain what is bad in a model."""
        for name, tensor in _other_state(model):
            self._note_state(name, tensor, may_mask=True)
        for name, parameter in model.named_parameters():
            self._note_state(name, parameter, may_mask=not parameter.requires_grad)
            if parameter.grad is not None:
                self._note_state(f"{name}.grad", parameter.grad, may_mask=False)

    def _note_state(self, name: str, tensor: Tensor, *, may_mask: bool) -> None:
        for part in filterfalse(is_finite, dense_parts(tensor)):
            trail = Trail(_origin(Kind.STATE, name, part))
            self._stains.write(part, [(presume_mask(trail, part) if may_mask else trail, None)])
            if isinstance(tensor, nn.Parameter) and (may_be_mask(part) or (may_mask and not part.isnan().any())):
                self.masking_parameters.add(name)

    def note_batch(self, places: Iterable[Place]) -> None:
        """Tag the entries of a batch, and stain the bad ones."""
        for path, value, axis, sample in places:
            tag = sample if axis is None else Along(axis, 1)
            if isinstance(value, Tensor):
                self._axes.mark(value, tag)
                for part in dense_parts(value):
                    if not is_finite(part):
                        self._stains.write(part, [(self._input(path, part, tag if part is value else None), None)])
            elif isinstance(value, (float, np.floating, np.ndarray)):
                array = np.asarray(value)
                if array.dtype.kind == "f" and not np.isfinite(array).all():
                    self._arrays.append((self._input(path, torch.from_numpy(array.astype(float)), tag), tag))

    def array_behind(self, tensor: Tensor) -> Trail | None:
        """Return the trail of the batch's array or numbers that a new tensor was made from, if one fits."""
        bad = int(bad_elements(tensor).count_nonzero())
        for trail, tag in self._arrays:
            facts = (trail.otherwise or trail.origin).facts
            if facts and (facts.bad, facts.total) == (bad, tensor.numel()):
                self._axes.mark(tensor, tag)
                return trail
        numbers = [trail for trail, tag in self._arrays if isinstance(tag, int)]
        if numbers and tensor.isnan().any():
            return Trail(numbers[0].origin, samples=frozenset().union(*(t.samples or () for t in numbers)))
        return None

    def number_behind(self, number: complex) -> Trail | None:
        """Return the trail of the batch's own number, if it has one equal to an operation's bad argument."""
        singles = ((trail, trail.origin.facts) for trail, _ in self._arrays)
        return next((trail for trail, f in singles if f and f.total == 1 and repr(f.result) == repr(number)), None)

    def unknown(self, tensor: Tensor) -> Trail:
        """Return a trail for bad values in a tensor that is neither the batch's nor the model's."""
        is_constant = not tensor.isnan().any()
        return Trail(_origin(Kind.DELIBERATE if is_constant else Kind.STATE, None, tensor))

    def _input(self, path: str, tensor: Tensor, tag: Tag) -> Trail:
        samples = self._axes.samples_of(tag, bad_elements(tensor))
        return presume_mask(Trail(_origin(Kind.INPUT, path, tensor), samples=samples), tensor)
