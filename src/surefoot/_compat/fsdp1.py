"""The flat parameters of FSDP1 (`FullyShardedDataParallel`)."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from surefoot._compat.probing import Feature
from surefoot._compat.sharding import FlatSharding


class FSDP1(FlatSharding):
    """The optimizer holds shards of the flat parameters, or with `use_orig_params` views of them."""

    gathers = True

    def __init__(self, wrappers: list[Any]) -> None:
        self._wrappers = wrappers
        self._flat: list[Tensor] = []
        without = "Gradients are checked only after FSDP1 has reduced them, so the rank at fault may go unnamed."
        if Feature(lambda: [wrapper._flat_param for wrapper in wrappers], without=without):
            self._flat = [wrapper._flat_param for wrapper in wrappers if wrapper._flat_param is not None]

    def leaves(self) -> list[Tensor]:
        return self._flat

    def drop_gradients(self) -> None:
        for flat in self._flat:
            flat.grad = None

    @contextmanager
    def isolated(self) -> Iterator[None]:
        gradients = [flat.grad for flat in self._flat]
        handles = [wrapper._handle for wrapper in self._wrappers if wrapper._handle]
        owners = [*handles, *{wrapper._exec_order_data for wrapper in self._wrappers}]
        saved = [{key: copy.copy(v) if type(v) is list else v for key, v in vars(each).items()} for each in owners]
        try:
            yield
        finally:
            for owner, attributes in zip(owners, saved, strict=True):
                vars(owner).update(attributes)
            for handle in handles:
                if handle.uses_sharded_strategy and not handle.needs_unshard():  # the pass has ended halfway
                    handle.flat_param.grad = None
                    handle.reshard(free_unsharded_flat_param=True)
            for flat, gradient in zip(self._flat, gradients, strict=True):
                flat.grad = gradient
