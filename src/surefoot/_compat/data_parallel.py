"""What DDP and FSDP2 keep out of sight: gradients that are not in `.grad`, and when ranks communicate."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from operator import attrgetter
from typing import Any

from torch import Tensor

from surefoot._compat.graph import leaves_of
from surefoot._compat.heap import instances_of
from surefoot._compat.probing import Feature
from surefoot._compat.sharding import Sharding, Tap
from surefoot._compat.subclasses import local
from surefoot._patching import wrap

_GROUP_API = attrgetter("post_backward", "reduce_grads", "all_reduce_grads", "_partial_reduce_output")
_SYNC_SETTINGS = attrgetter("reduce_grads", "all_reduce_grads")
_PARAMETER_API = attrgetter("accumulate_unsharded_grad_if_needed", "unsharded_accumulated_grad")


class FSDP2(Sharding):
    """The gradients that FSDP2 holds before it has reduced them. If its private API has changed, none is seen."""

    gathers = hides_gradients = True

    def __init__(self, modules: list[Any]) -> None:
        self._modules = modules
        self._groups: list[Any] = []
        without = "Gradients are checked only after FSDP2 has reduced them, so the rank at fault may go unnamed."
        if not Feature(lambda: self._find_groups(modules), without=without):
            self._groups = []

    def _find_groups(self, modules: list[Any]) -> None:
        states = [module._get_fsdp_state() for module in modules]
        # Before torch 2.12 a module had at most one group.
        lists = [s._fsdp_param_groups if hasattr(s, "_fsdp_param_groups") else [s._fsdp_param_group] for s in states]
        self._groups = list({id(group): group for groups in lists for group in groups if group is not None}.values())
        for group in self._groups:
            _GROUP_API(group)
            for parameter in group.fsdp_params:
                _PARAMETER_API(parameter)

    def tapped(self, tap: Tap) -> AbstractContextManager[object]:
        def post_backward(group: Any, method: Any, *args: Any) -> Any:
            if group.reduce_grads:
                for parameter in group.fsdp_params:
                    parameter.accumulate_unsharded_grad_if_needed()
                if gradients := _unreduced(group):
                    tap(gradients)
            return method(*args)

        undo = ExitStack()
        for group in self._groups:
            undo.callback(wrap(group, "post_backward", partial(post_backward, group)))
        return undo

    def sync_settings(self) -> list[tuple[bool, bool]]:
        return list(map(_SYNC_SETTINGS, self._groups))

    def set_sync_settings(self, settings: list[tuple[bool, bool]]) -> None:
        for group, (reduces, all_reduces) in zip(self._groups, settings, strict=True):
            group.reduce_grads, group.all_reduce_grads = reduces, all_reduces

    def reshard(self) -> None:
        for module in self._modules:
            module.reshard()

    @contextmanager
    def isolated(self) -> Iterator[None]:
        self.reshard()
        held = [(group, "_partial_reduce_output") for group in self._groups]
        for parameter in (parameter for group in self._groups for parameter in group.fsdp_params):
            held += [(parameter, "unsharded_accumulated_grad"), (_unsharded(parameter), "grad")]
        accumulated = [(owner, name, getattr(owner, name)) for owner, name in held if owner is not None]
        self.drop_gradients()
        try:
            yield
        finally:
            self.drop_gradients()
            self._end_iteration()
            self.reshard()
            for owner, name, gradient in accumulated:
                setattr(owner, name, gradient)

    def _end_iteration(self) -> None:
        """Do what the end of a backward pass does, since the replay may not have got that far."""
        for module in self._modules:
            state = module._get_fsdp_state()
            if hasattr(module, "reset_iter_state"):
                if state._is_root:
                    module.reset_iter_state()
                continue
            state._training_state = type(state._training_state).IDLE  # older versions of torch
            state._state_ctx.iter_forward_root, state._state_ctx.post_backward_final_callback_queued = None, False
            state._modules_to_run_forward.clear()
            if state._is_root is not None and (group := state._fsdp_param_group):
                group.finalize_backward()
                group._training_state = state._training_state
                group.comm_ctx.post_forward_order.clear()

    def unreduced(self) -> list[Tensor]:
        """Return the gradients that have been accumulated with the gradient sync off."""
        return [gradient for group in self._groups for gradient in _unreduced(group)]

    def drop_gradients(self) -> None:
        for group in self._groups:
            group._partial_reduce_output = None
            for parameter in group.fsdp_params:
                parameter.unsharded_accumulated_grad = None
                if (unsharded := _unsharded(parameter)) is not None:
                    unsharded.grad = None


def _unreduced(group: Any) -> list[Tensor]:
    pairs = [(p.unsharded_accumulated_grad, getattr(_unsharded(p), "grad", None)) for p in group.fsdp_params]
    return [local(gradient) for pair in pairs for gradient in pair if gradient is not None]


def _unsharded(parameter: Any) -> Tensor | None:
    return getattr(parameter, "_unsharded_param", None)  # set by the first forward pass


class DDPState:
    """The private state of one DDP wrapper."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper
        self._ended_join: object = None
        self._buckets = Feature(
            lambda: (wrapper._has_rebuilt_buckets, wrapper.reducer._reset_state),
            without="After a skipped first step, DDP may round differently from a run that never saw that batch.",
        )
        self._join = Feature(
            lambda: wrapper._join_config.enable, without="DDP's Join, which is not supported, cannot be detected."
        )

    def bypass(self) -> Callable[[], None]:
        """Have the wrapper only move the inputs and call its module, and return what undoes that."""
        return wrap(
            self._wrapper, "forward", lambda _, *args, **kwargs: self._wrapper._run_ddp_forward(*args, **kwargs)
        )

    @property
    def syncs(self) -> bool:
        """Whether its latest forward pass was one whose gradients are averaged."""
        return self._wrapper.require_forward_param_sync and self._wrapper.require_backward_grad_sync

    def expect_backward(self, root: Tensor) -> None:
        """Do what the end of its forward pass does, if it has parameters that `root` depends on."""
        wrapper = self._wrapper
        if not set(map(id, wrapper.parameters())).isdisjoint(map(id, leaves_of(root))):
            finds_unused = wrapper.find_unused_parameters and not wrapper.static_graph
            wrapper.reducer.prepare_for_backward([root] * finds_unused)

    def forget_first_step(self) -> None:
        """Undo the plan to rearrange the buckets after a first step, since their order affects rounding."""
        wrapper = self._wrapper
        keeps_order = wrapper.static_graph or wrapper.find_unused_parameters
        if not keeps_order and self._buckets and not wrapper._has_rebuilt_buckets:
            wrapper.reducer._reset_state()

    @property
    def joined(self) -> bool:
        """Whether the wrapper is under a `Join` that still exists."""
        if not self._join or not (config := self._wrapper._join_config).enable or config is self._ended_join:
            return False
        # The setting outlives the `with` block. This walk of the heap happens once for each `Join`.
        from torch.distributed.algorithms.join import Join

        if any(self._wrapper in getattr(join, "_joinables", [self._wrapper]) for join in instances_of(Join)):
            return True
        self._ended_join = config
        return False


def pipeline_stage_modules() -> list[object]:
    """Return the modules of all pipeline stages. A module does not know that it is one; only the stage does."""
    stages = sys.modules.get("torch.distributed.pipelining.stage")
    base = getattr(stages, "_PipelineStageBase", None) or getattr(stages, "PipelineStage", None)
    return [getattr(stage, "submod", None) for stage in instances_of(base)] if base else []
