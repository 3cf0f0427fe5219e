"""Finds parameters that the loss depends on, and that get no gradient or that no optimizer holds."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from surefoot._checks.check import could_not_run, did_not_apply, note, passed, warning
from surefoot._checks.model_parts import by_module
from surefoot._checks.preflight.forward import Edit, Forward
from surefoot._checks.preflight.noise import Redrawn
from surefoot._checks.preflight.run import norms_of
from surefoot._checks.preflight.subject import Subject
from surefoot._checks.wording import listed
from surefoot._compat.heap import instances_of
from surefoot._records import RootCause, Verdict
from surefoot._state.modules import parameters_in
from surefoot._state.optimizer import parameters_of
from surefoot._step import Finding

_MOST_PARTS = 8
_HIDDEN = "FSDP and DeepSpeed keep the gradients to themselves. Run preflight on one device."


class _Frozen(Edit):
    """Notes the modules that run under `no_grad`, or in evaluation mode beside some that train."""

    def __init__(self) -> None:
        self._without_gradients: set[str] = set()
        self._modes: dict[str, bool] = {}

    def before_module(self, forward: Forward, name: str, module: nn.Module, args: Any) -> None:
        self._modes[name] = module.training
        if not torch.is_grad_enabled():
            self._without_gradients.add(name)

    def owns(self, parameter: str) -> bool:
        owner = parameter.rpartition(".")[0]
        while owner and owner not in self._modes:  # attention reads the weights of its `out_proj` without a call
            owner = owner.rpartition(".")[0]
        return owner in self._without_gradients or (any(self._modes.values()) and not self._modes.get(owner, True))


def without_gradient(subject: Subject) -> Finding | Verdict:
    run = subject.run
    if run.components.parallel.sharding.hides_gradients and not run.parameters:
        return could_not_run(_HIDDEN)
    if not run.count:
        return could_not_run("No backward pass reached the parameters.")
    # Of several optimizers, one may be waiting for a later phase of the run.
    optimizers = [each for each in run.components.optimizers if id(each) in run.stepped] or run.components.optimizers
    held = {id(parameter) for optimizer in optimizers for parameter in parameters_of(optimizer)}
    trained = {name: p for name, p in subject.parameters.items() if id(p) in held and p.requires_grad and p.numel()}
    names = [name for name, p in trained.items() if run.last_gradients.get(id(p), 0) <= run.count // 2]
    if not names:
        return passed(f"All {len(trained):,} parameters in the optimizer have had a gradient.")
    plain = subject.replay(backward=True, gradients_of=[trained[name] for name in names])
    norms = {name: norm for name, norm in zip(names, plain.grad_norms, strict=True) if not norm}
    # A bias may cancel, a scalar may rest at its clamp, and a perfect fit has no gradient at all.
    has_dead_matrix = any(norm == 0 and trained[name].dim() > 1 for name, norm in norms.items())
    if not has_dead_matrix or subject.has_converged(plain.loss):
        norms = {name: norm for name, norm in norms.items() if norm is None}
    # Something else trains a parameter that moves without a gradient, such as an EMA.
    moved = _moved(subject, list(norms))
    suspects = [name for name, norm in norms.items() if norm == 0 or name not in moved]
    is_all = len(suspects) == len(trained)

    def loss_with_noise_in(part: list[str]) -> float | None:
        loss = subject.replay(weights=Redrawn(tuple(part))).loss
        return None if abs(loss - plain.loss) <= 1e-4 * abs(plain.loss) else loss

    if not suspects or not (is_all or (changed := loss_with_noise_in(suspects)) is not None):
        return passed(f"The loss does not need a gradient for {listed(names)}. All other parameters have had one.")
    if not is_all:  # an unused head may be among them, and must not be named
        modules = [name.rpartition(".")[0] for name in suspects]
        parts = [[suspects[index] for index in part] for part in by_module(modules, _MOST_PARTS)]
        used = [name for part in parts if loss_with_noise_in(part) is not None for name in part]
        suspects = used or suspects
    subject.forward(frozen := _Frozen())
    if not is_all and not (
        unfrozen := [name for name in suspects if not (frozen.owns(name) or _is_copy(subject, name))]
    ):
        return note(f"{listed(suspects)} get no gradient, and run as a teacher or a frozen backbone would.")
    suspects = suspects if is_all else unfrozen
    is_cut = norms[suspects[-1]] is None
    evidence = (
        f"The gradient of {'every parameter' if is_all else listed(suspects)} has been "
        f"{'missing' if is_cut else 'exactly zero'} in the last {run.count - run.count // 2:,} of {run.count:,} passes"
    )
    cause = RootCause(
        kind="no_gradient",
        names=tuple(suspects),
        evidence=f"{evidence}, at a loss of {plain.loss:.5g}."
        if is_all
        else f"{evidence}, yet with other values for them the loss goes from {plain.loss:.5g} to {changed:.5g}.",
        fix="Look for a cut in the graph after them: detach(), .data, .item(), torch.tensor(), NumPy or argmax. If "
        "they are frozen on purpose, call requires_grad_(False) on them."
        if is_cut
        else "Look at what follows them: a dead ReLU, saturated units, a softmax over one value, round, sign or clamp.",
        confirmed=True,
    )
    harm = "the weights get no gradient" if is_all else "parameters that the loss depends on get no gradient"
    return warning(harm, cause, subject.place_of(suspects[::-1]))


def in_no_optimizer(subject: Subject) -> Finding | Verdict:
    run = subject.run
    if run.components.parallel.sharding.hides_gradients and not run.parameters:
        return could_not_run(_HIDDEN)
    if not run.updates:
        return did_not_apply("No update was made.")
    optimizers = [each for each in instances_of(Optimizer) if "param_groups" in vars(each)]
    held = {id(parameter) for optimizer in optimizers for parameter in parameters_of(optimizer)}
    used = [name for name, p in subject.parameters.items() if id(p) in run.last_gradients and p.requires_grad]
    names = [name for name in used if id(subject.parameters[name]) not in held]
    subject.forward(frozen := _Frozen())
    moved = _moved(subject, names)
    if names := [name for name in names if name not in moved and not frozen.owns(name)]:
        # A model that was trained earlier in the script has kept its last gradients.
        outcome = subject.replay(backward=True, gradients_of=[subject.parameters[name] for name in names])
        names = [name for name, norm in zip(names, outcome.grad_norms, strict=True) if norm]
    if not names:
        return passed(f"Of {len(used):,} parameters with a gradient, none is left out of training.")
    seen = f"No optimizer holds {listed(names)}, which get gradients and have not changed in {run.updates:,} updates."
    inside = set(map(id, parameters_in(run.components.model)))
    # A layer that was replaced has left its old parameters in the optimizer.
    called = set(map(id, parameters_in(nn.ModuleList(subject.called))))
    stale = any(id(p) not in called and id(p) not in run.last_gradients for p in run.components.parameters())
    own = [name for name in names if id(subject.parameters[name]) in inside]
    first_held = next((at for at, name in enumerate(used) if id(subject.parameters[name]) in held), len(used))
    if not (stale and own) and all(used.index(name) < first_held for name in own):
        return note(f"{seen} That is right for a frozen backbone or a loss network.")
    cause = RootCause(
        kind="not_updated",
        names=tuple(names),
        evidence=seen,
        fix="Build the optimizer after the model is complete, from all its parameters. If they are frozen on purpose, "
        "call requires_grad_(False) on them.",
        confirmed=True,
    )
    return warning("some parameters are never updated", cause, subject.place_of(names))


def _moved(subject: Subject, names: list[str]) -> set[str]:
    parameters = [subject.parameters[name] for name in names]
    firsts = [subject.run.first_norms.get(id(parameter)) for parameter in parameters]
    return {name for name, first, now in zip(names, firsts, norms_of(parameters), strict=True) if first != now}


def _is_copy(subject: Subject, name: str) -> bool:
    """A network that started as a copy of a trained one is a target or a teacher."""
    firsts, own = subject.run.first_norms, id(subject.parameters[name])
    return firsts.get(own) in [firsts[key] for key in subject.run.last_gradients if key != own]
