"""A backward pass that can run under a function mode and leaves no gradient behind."""

from contextlib import AbstractContextManager, ExitStack, nullcontext

import torch

from surefoot._compat.graph import gradient_set_aside, leaves_of
from surefoot._compat.probing import Feature


def _probe() -> None:
    with torch.inference_mode(False), torch.enable_grad():
        leaf = torch.ones((), device="cpu", requires_grad=True)
        copy_gradient_hooks(leaf, leaf)
        leaf_gradients(leaf * 2, nullcontext())


GRADIENT_CHECK = Feature(_probe, without="Gradients cannot be checked.")


def leaf_gradients(loss: torch.Tensor, mode: AbstractContextManager[None]) -> dict[int, torch.Tensor]:
    """Return the gradients of the leaves in the loss's graph, by the leaves' ids, and keep their `.grad`.

    This is a whole backward pass and not `autograd.grad`, which reentrant checkpointing rejects. A leaf that
    only a nested backward pass reaches is not in the graph, and gets its gradient in `.grad`.
    """
    leaves, seed = leaves_of(loss), torch.ones_like(loss)
    with ExitStack() as stack:
        for leaf in leaves:
            stack.enter_context(gradient_set_aside(leaf))
        with mode:  # the public entry points would switch it off for the whole pass
            torch.autograd.graph._engine_run_backward(
                (loss,),
                (seed,),
                keep_graph=True,
                create_graph=False,
                allow_unreachable=True,
                accumulate_grad=True,
            )
        return {id(leaf): leaf.grad for leaf in leaves if leaf.grad is not None}


def copy_gradient_hooks(source: torch.Tensor, twin: torch.Tensor) -> None:
    """Give `twin` the hooks that edit the gradient of `source`, but not those that act on it afterwards."""
    for hook in (source._backward_hooks or {}).values():
        twin.register_hook(hook)
