"""A copy of a model's buffers, from which a forward pass can be undone.

The frozen parameters that hold state count as buffers here.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from itertools import chain, compress
from operator import attrgetter, getitem, is_not, not_
from typing import Any

import torch
from torch import Tensor, nn

from surefoot._compat import foreach
from surefoot._compat.attributes import tensor_versions
from surefoot._compat.module_tables import buffer_table, child_table, is_persistent, parameter_table
from surefoot._state.frozen import FrozenParameters
from surefoot._tensors.layouts import PLAIN_TYPES, REDUCIBLE, floating_values, local, plain_parts
from surefoot._tensors.scan import (
    DeferredScalar,
    add,
    deferred,
    has_nan,
    nonfinite_among,
    read,
    square_sum,
    which_finite,
)
from surefoot._tensors.trees import join

# A buffer is first examined for being a mask once some steps have had the chance to change it, and again and again.
_CONTAINERS = nn.Sequential, nn.ModuleList, nn.ModuleDict
_FIRST_MASK_TEST, _MASK_TEST_INTERVAL = 3, 100
_SMALLEST_MASK = 1024
# Beside an infinity, a value that has grown past this shows that an outlier has gone into the statistics.
_HUGE = 1e12
_layout = attrgetter("shape", "dtype", "device", "layout")
_table, _key, _copies, _overflows = map(attrgetter, ("table", "key", "copies", "overflows"))


class _SavedBuffer:
    """One buffer of one module."""

    def __init__(self, path: str, module: nn.Module, key: str) -> None:
        self.path, self.module, self.key, self.name = path, module, key, join(path, key)
        self.is_parameter = key not in buffer_table(module)
        self.table = parameter_table(module) if self.is_parameter else buffer_table(module)
        #: Copies of its parts.
        self.copies: list[Tensor] = []
        self.was_lazy = False
        #: Whether the copies' square sum is not finite, as a mask's is not. None until that has been read.
        self.overflows: bool | None = None
        #: Whether it may hold NaN: it did when it was first seen, or in a step that was healthy all the same.
        self.may_hold_nan: bool | None = None
        self._layouts: list[Any] = []
        #: Set for a large mask, which need not be copied again while this stays the same.
        self.mask_version: object = None

    def live(self) -> Tensor | None:
        return self.table[self.key] if self.key in self.table else None  # noqa: SIM401

    def is_untouched_mask(self) -> bool:
        """Return whether the copy is known to be current. In other buffers, kernels and `.data` write unseen."""
        return self.mask_version is not None and self.mask_version == _version(self.live())

    def is_weight(self) -> bool:
        """Return whether it is a parameter that is gone, or trainable, or unchanged and perhaps in read-only memory."""
        if not self.is_parameter:
            return False
        if (live := self.live()) is None or live.requires_grad:
            return True
        return not self.was_reshaped() and all(map(_has_same_bits, plain_parts(live), self.copies))

    def parts_to_copy(self, buffer: Tensor | None) -> list[Tensor]:
        """Return a buffer's parts, with `copies` made to fit them."""
        self.was_lazy, self.mask_version = buffer is not None and nn.parameter.is_lazy(buffer), None
        parts = [] if buffer is None else plain_parts(buffer)
        if (layouts := list(map(_layout, parts))) != self._layouts:
            with torch.inference_mode(False):
                self.copies = [part.detach().clone() for part in parts]
            self._layouts, self.overflows = layouts, None
        return parts

    def was_reshaped(self) -> bool:
        live = self.live()
        return [part.shape for part in ([] if live is None else plain_parts(live))] != [c.shape for c in self.copies]

    def is_of_norm_layer(self) -> bool:
        return hasattr(self.module, "track_running_stats") or "num_batches_tracked" in self.table  # if traced

    def has_become_huge(self) -> bool:
        live = self.live()
        return live is not None and _largest_finite(self.copies) <= _HUGE < _largest_finite([live])

    def repair(self, buffer: Tensor | None) -> None:
        """Give the saved values to the elements that are not finite. The others keep their update."""
        live = self.live()
        if live is None or not (_is_simple(live) and _layout(live) == _layout(self.copies[0])):
            self.restore(buffer)
            return
        repaired = torch.where(live.isfinite(), live.detach(), self.copies[0])
        if live is buffer or self.is_parameter:
            overwrite(live, repaired)
        else:  # the model has assigned a tensor that the loop may have too
            self.table[self.key] = repaired

    def restore(self, buffer: Tensor | None) -> None:
        """Put back the object that the module held when it was saved, with its values."""
        if self.was_lazy:
            if hasattr(self.module, "reset_running_stats"):  # a lazy norm layer had no statistics to copy
                self.module.reset_running_stats()  # type: ignore[operator]
        elif buffer is None:
            self.table[self.key] = None
        elif self.copies:  # an offloaded buffer has none, and is left to the code that moves it
            self.table[self.key] = buffer
            for part, copy in zip(plain_parts(buffer), self.copies, strict=False):
                overwrite(buffer if type(buffer) in PLAIN_TYPES else part, copy)


class SavedBuffers:
    """Copies a model's buffers and puts them back, also where one was replaced or resized.

    Every buffer but a large mask is copied each time, because BatchNorm writes its statistics without marking them
    changed. A cache that the model has rebuilt is not put back: see `_is_rebuilt_cache`. While the buffers keep their
    types and shapes, a step runs no Python for any one of them.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._saved: list[_SavedBuffer] = []
        self._attributes: dict[str, dict[str, Any]] = {}
        self._held: dict[_SavedBuffer, Tensor | None] = {}
        self._saves = 0
        self._frozen, self._was_restored = FrozenParameters(), False
        self._find_buffers()

    def _find_buffers(self) -> None:
        modules = dict(self._model.named_modules())
        known = {(saved.path, id(saved.module), saved.key): saved for saved in self._saved}
        self._frozen.find(modules)
        slots = [(path, module, key) for path, module in modules.items() for key, _ in buffer_table(module).items()]
        unique = {(path, id(module), key): module for path, module, key in (*slots, *self._frozen.to_save())}
        self._saved = [known.get(at) or _SavedBuffer(at[0], module, at[2]) for at, module in unique.items()]
        paths = {path for saved in self._saved for path in _paths_to(saved.path)}
        self._owners = {path: modules[path] for path in paths if not _is_torchs_own(modules[path])}
        parents = (each for each in modules.values() if len(child_table(each)) or isinstance(each, _CONTAINERS))
        self._children = [child_table(parent).values() for parent in parents]
        self._buffer_tables = [*map(buffer_table, modules.values())]
        self._structure = self._read_structure()
        self._held = {saved: self._held.get(saved) for saved in self._saved}
        self._set_masks_apart()

    def _set_masks_apart(self) -> None:
        self._masks = [saved for saved in self._saved if saved.mask_version is not None]
        self._others = [saved for saved in self._saved if saved.mask_version is None]
        self._mask_versions = _versions(_live(self._masks))
        #: The types and layouts that the copies of the others fit, where all are plain tensors.
        self._form: object = None

    def _changing(self) -> list[_SavedBuffer]:
        """Return all but the masks that are untouched."""
        if _versions(_live(self._masks)) == self._mask_versions:
            return self._others
        return [saved for saved in self._saved if not saved.is_untouched_mask()]

    def _read_structure(self) -> tuple[int, list[nn.Module | None]]:
        """Return what changes when a module or a buffer is added."""
        return sum(map(len, self._buffer_tables)), [*chain.from_iterable(self._children)]

    def save(self) -> None:
        """Copy the buffers as they are now, reusing the last copy's memory. Syncs only in the first steps."""
        self._saves, self._was_restored = self._saves + 1, False
        if self._frozen.is_watching and self._saves > 1:
            self._frozen.before_pass(self._saves)
            self._find_buffers()
        elif self._read_structure() != self._structure:
            self._find_buffers()
        if not self._saved:
            return
        self._attributes = dict(zip(self._owners, map(dict, map(vars, self._owners.values())), strict=True))
        tests_for_masks = self._saves % _MASK_TEST_INTERVAL == _FIRST_MASK_TEST
        changing = self._others if not self._masks else self._saved if tests_for_masks else self._changing()
        live = _live(changing)
        self._held.update(zip(changing, live, strict=True))
        parts, kinds = list(filter(partial(is_not, None), live)), list(map(type, live))
        form = {Tensor, nn.Parameter, type(None)}.issuperset(kinds) and (kinds, list(map(_layout, parts)))
        if changing is not self._others or not form or form != self._form:
            parts = [part for pair in zip(changing, live, strict=True) for part in _SavedBuffer.parts_to_copy(*pair)]
            self._set_masks_apart()
            self._form = len(parts) == len(kinds) - kinds.count(type(None)) and changing == self._others and form
        with torch.no_grad():
            foreach.copy(list(chain.from_iterable(map(_copies, changing))), parts)
        if tests_for_masks:
            large = [(s, b) for s, b in zip(changing, live, strict=True) if type(b) is Tensor and b.dim() > 1]
            if masks := [(saved, buffer) for saved, buffer in large if _is_large_mask(buffer)]:
                for saved, buffer in masks:
                    saved.mask_version = _version(buffer)
                self._set_masks_apart()

    def restore(self, *, nonfinite_only: bool = False) -> None:
        """Put back the buffers that `save` saw."""
        nonfinite, self._was_restored = dict(self.newly_nonfinite()), True
        for saved in self._saved:
            if saved.name in nonfinite or not (nonfinite_only or self._stays(saved)):
                saved.restore(self._held.get(saved))

    def _stays(self, saved: _SavedBuffer) -> bool:
        if saved.is_untouched_mask() or saved.is_weight():
            return True
        return (live := saved.live()) is not None and self._is_rebuilt_cache(saved) and not has_nan(live)

    def parameters(self) -> list[Tensor]:
        """Return the frozen parameters that hold state."""
        return [parameter for slot in self._frozen.state() if (parameter := slot.frozen()) is not None]

    def _is_rebuilt_cache(self, saved: _SavedBuffer) -> bool:
        """Return whether the model may remember this buffer's change elsewhere, so that undoing it would break it.

        A RoPE table or a mask is rebuilt for a longer input, and its length is kept in a plain attribute.
        """
        derived = not is_persistent(saved.module, saved.key)
        if saved.was_reshaped():
            return not saved.was_lazy and (derived or any(map(self._attribute_changed, _paths_to(saved.path))))
        return self._attribute_changed(saved.path) and (derived or _is_infinite_mask(saved.live()))

    def _attribute_changed(self, path: str) -> bool:
        if path not in self._attributes:
            return False
        before = self._attributes[path]
        now = {name: value for name, value in vars(self._owners[path]).items() if _is_size_or_flag(value)}
        return any(
            not _is_size_or_flag(before.get(name)) or before[name] != now[name] for name in now.keys() - {"training"}
        )

    def suspicion(self) -> DeferredScalar:
        """Return a total that is finite if no buffer has become non-finite since `save`. Does not sync.

        A buffer that always holds an infinity gets a closer look that stays on the device. Finding out which those
        are syncs, once. So does finding the frozen parameters that the first passes write to.
        """
        if self._frozen.before:
            self._frozen.after_pass()
        if not self._saved:
            return 0.0
        if None in map(_overflows, self._saved):
            _classify([saved for saved in self._saved if saved.overflows is None])
        changing = self._changing() if self._masks else self._others
        overflows = list(map(_overflows, changing))
        usual = list(filter(partial(is_not, None), compress(_live(changing), map(not_, overflows))))
        pairs: dict[torch.device, list[Tensor]] = defaultdict(list)
        for saved in compress(changing, overflows):
            if (live := saved.live()) is None:
                continue
            before = [values for copy in saved.copies for values in floating_values(copy)]
            for pair in zip(before, floating_values(live), strict=False):
                pairs[pair[1].device] += [values if values.dtype in REDUCIBLE else values.float() for values in pair]
        total = square_sum(usual)
        return add([total, *map(_infinite_if_newly_nonfinite, pairs.values())]) if pairs else total

    def damaged(self) -> list[tuple[str, Tensor]]:
        """Return the buffers that had gained a NaN before `save`. An infinity may have been set on purpose.

        After `restore`, also the frozen parameters that have gained one and have no copy.
        """
        copies = [(saved.name, copy) for saved in self._saved if saved.may_hold_nan is False for copy in saved.copies]
        missed = self._frozen.with_new_nan({saved.name for saved in self._saved}) if self._was_restored else []
        return [(name, copy) for name, copy in nonfinite_among(copies) if has_nan(copy)] + missed

    def accept_the_rest(self) -> list[str]:
        """Take as harmless what `repair` has left, and any NaN from before `save`. Return those buffers' names."""
        names, resized = dict(self.damaged()), self._repairable()
        for saved in resized:  # the model may remember the new size, so it becomes the state to go back to
            self._held[saved] = saved.live()
            saved.parts_to_copy(saved.live())
            self._set_masks_apart()
        accepted = resized + [saved for saved in self._saved if saved.name in names and not saved.is_of_norm_layer()]
        for saved in accepted:
            saved.may_hold_nan, saved.overflows = True, None
        return [saved.name for saved in accepted]

    def repair(self) -> list[str]:
        """Put back the buffers that are newly not finite, where they keep their shape. Return their names."""
        repaired = [saved for saved in self._repairable() if not saved.was_reshaped()]
        for saved in repaired:
            saved.repair(self._held.get(saved))
        return [saved.name for saved in repaired]

    def _repairable(self) -> list[_SavedBuffer]:
        names = {} if self.beyond_repair() else dict(self.newly_nonfinite())
        return [saved for saved in self._saved if saved.name in names]

    def beyond_repair(self) -> list[tuple[str, Tensor]]:
        """Return the buffers that are newly not finite, if only undoing their pass will do.

        Statistics that normalise belong together: where a variance has overflowed, the finite mean is ruined too.
        """
        found = dict(self.newly_nonfinite())
        paths = {saved.path for saved in self._saved if saved.name in found}
        beside = (saved for saved in self._saved if saved.path in paths)
        return list(found.items()) if any(each.is_of_norm_layer() or each.has_become_huge() for each in beside) else []

    def newly_nonfinite(self) -> list[tuple[str, Tensor]]:
        """Return the buffers that were finite when saved and no longer are, but for masks that have been built."""
        found = []
        for saved, live in nonfinite_among(
            [(saved, live) for saved in self._saved if (live := saved.live()) is not None]
        ):
            saved.overflows = None
            is_new_mask = not has_nan(live) and (saved.was_reshaped() or _is_infinite_mask(live))
            if saved.copies and not is_new_mask and all(which_finite(saved.copies)):
                found.append((saved.name, live))
        return found


def restore_buffers(model: nn.Module, saved: Mapping[str, Tensor]) -> None:
    """Give buffers their values from an earlier step, by the names of `named_buffers`.

    A cache that has been rebuilt in another size since then stays, because the model may remember that size.
    """
    for name, live in model.named_buffers():
        if name not in saved or nn.parameter.is_lazy(live):
            continue
        path, _, key = name.rpartition(".")
        module, values = model.get_submodule(path), local(live)
        may_be_cache = not is_persistent(module, key) or values.numel() > saved[name].numel()
        if values.shape == saved[name].shape or not may_be_cache or _is_torchs_own(module) or has_nan(live):
            overwrite(live, saved[name])


def overwrite(tensor: Tensor, saved: Tensor) -> None:
    """Give a tensor, or this rank's shard of it, saved values, without autograd noticing."""
    target = local(tensor)
    if target.is_meta or saved.is_meta:
        return
    if type(target) not in PLAIN_TYPES and len(parts := plain_parts(target)) == len(plain_parts(saved)) > 1:
        for part, source in zip(parts, plain_parts(saved), strict=True):
            overwrite(part, source)
    elif target.shape != saved.shape or target.layout is not torch.strided:
        target.data = saved.to(target.device, copy=True)
    elif 0 not in target.stride() or not torch.equal(target, saved.to(target.device)):  # expanded ones refuse writes
        with torch.inference_mode(target.is_inference()):
            target.data.copy_(saved, non_blocking=target.is_cuda)


def _live(saved: list[_SavedBuffer]) -> list[Any]:
    try:
        return list(map(getitem, map(_table, saved), map(_key, saved)))
    except KeyError:
        return [each.live() for each in saved]


def _versions(masks: list[Any]) -> object:
    is_plain = {Tensor}.issuperset(map(type, masks))
    return (list(map(id, masks)), list(map(Tensor.data_ptr, masks)), tensor_versions(masks)) if is_plain else object()


def _classify(unknown: list[_SavedBuffer]) -> None:
    for saved, total in zip(unknown, read([square_sum(saved.copies) for saved in unknown]), strict=True):
        if saved.may_hold_nan is None and saved.copies:
            saved.may_hold_nan = math.isnan(total)
        saved.overflows = math.isinf(total) or (math.isnan(total) and bool(saved.may_hold_nan))


def _infinite_if_newly_nonfinite(pairs: list[Tensor]) -> DeferredScalar:
    """Take buffers as they were and as they are, in turn, on one device."""
    finite = foreach.norms(pairs, math.inf).isfinite()
    return deferred(torch.where((finite[::2] & ~finite[1::2]).any(), math.inf, 0.0))


def _largest_finite(tensors: list[Tensor]) -> float:
    parts = (values if values.dtype in REDUCIBLE else values.float() for t in tensors for values in floating_values(t))
    return max((float(part.nan_to_num(0, 0, 0).abs().max()) for part in parts), default=0.0)


def _has_same_bits(tensor: Tensor, copy: Tensor) -> bool:
    if _layout(tensor) != _layout(copy):
        return False
    return torch.equal(*(each.detach().contiguous().view(-1).view(torch.uint8) for each in (tensor, copy)))


def _is_simple(tensor: Any) -> bool:
    usual = type(tensor) in PLAIN_TYPES and tensor.layout is torch.strided and not tensor.is_meta
    return usual and (tensor.dtype in REDUCIBLE or tensor.dtype in (torch.bool, torch.uint8, torch.int32, torch.int64))


def _is_infinite_mask(tensor: Any) -> bool:
    """Return whether a tensor is as an additive mask is: with -inf and 0, and without NaN or +inf. Syncs."""
    return _is_simple(tensor) and bool(tensor.isneginf().any() & (tensor == 0).any() & (tensor < math.inf).all())


def _is_large_mask(tensor: Any) -> bool:
    """Return whether a large tensor has exactly two values, or is an additive mask.

    On an accelerator none counts as one, since a copy costs less there than this test's sync.
    """
    if (
        not tensor.is_cpu
        or not _is_simple(tensor)
        or tensor.numel() < _SMALLEST_MASK
        or tensor.dim() < 2
        or tensor.is_inference()
    ):
        return False
    low, high = tensor.amin(), tensor.amax()
    return bool((low != high) & ((tensor == low) | (tensor == high)).all()) or _is_infinite_mask(tensor)


def _version(tensor: Any) -> object:
    return (id(tensor), tensor.data_ptr(), *tensor_versions([tensor])) if _is_simple(tensor) else None


def _is_size_or_flag(value: object) -> bool:
    return isinstance(value, int) or (isinstance(value, tuple) and all(isinstance(size, int) for size in value))


def _is_torchs_own(module: nn.Module) -> bool:
    """Return whether it is one of torch's layers or wrappers, which keep no caches. Containers may be given any."""
    return type(module).__module__.startswith(("torch.nn.parallel", "torch.ao", "torch.nn.modules.batchnorm"))


def _paths_to(path: str) -> list[str]:
    """Return "", "a" and "a.b" for "a.b"."""
    keys = path.split(".") if path else []
    return [".".join(keys[:depth]) for depth in range(len(keys) + 1)]
