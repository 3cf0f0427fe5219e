"""The exact look that a suspicious step gets: what is not finite, in which micro-batch, and on which ranks.

All ranks call these functions together.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from surefoot._checks.history import History
from surefoot._checks.repairs import repairs_gradients
from surefoot._failures import ignoring_failures
from surefoot._records import Diagnosis, Hint
from surefoot._state.components import TrainingComponents
from surefoot._state.modules import is_ordinary
from surefoot._state.optimizer import parameters_of
from surefoot._step import Finding, MicroBatch, StepState
from surefoot._tensors.scan import all_tensors_finite, has_nan, nonfinite_among, read, square_sum
from surefoot._tensors.summaries import summarize
from surefoot._tensors.trees import leaves

_TABLE_ROWS = 20
_BEFORE_UPDATE = "It was not finite before optimizer.step()."
_CHECK_WRITES = "check the initialisation, the checkpoint that was loaded, code that writes to it, and the hardware."
_MASK = "An infinity that is meant as a mask belongs in a buffer."
_AFTER_UPDATE = Hint("Its gradient was finite.", fix="check the learning rate and the optimizer's other settings.")
_NO_UPDATE = Hint(
    "The guard's optimizer has not stepped since then, so something else wrote it, such as a hand-written update.",
    fix="make the update in optimizer.step(), where the guard can withhold it.",
)
_AFTER_BACKWARD = Hint(
    "The gradients were finite when the backward pass ended.", fix="check the code between it and optimizer.step()."
)


class _Seen(NamedTuple):
    """What one rank saw."""

    diagnosis: Diagnosis
    #: The first micro-batch that shows it, or -1 if it is older. Later ones may have got it from another rank.
    micro_batch: int
    value: str | None = None
    #: False for a gradient that became non-finite only when it was averaged or clipped.
    own: bool = True


def before_update(step: StepState, history: History) -> Finding | None:
    """Return what the quick check suspects, or None if the values were only large.

    It is a fault if it would reach the state, or would have the scaler drop the update. Otherwise it is a warning.
    """
    components, options, stats = history.components, history.options, step.stats
    assert stats
    optimizer = stats.optimizer() if stats.optimizer else None
    is_dropped = stats.overflow and components.scaler is not None
    collapsed = is_dropped and stats.scale <= options.min_scale
    if not (stats.suspicious or stats.has_bad_value or collapsed):
        return None
    is_strict = options.on_fault == "stop"
    may_harm = is_strict or stats.suspicious or is_dropped
    state = _bad_state(components, updated=stats.optimizer in step.requested) if may_harm else None
    if state and optimizer is None and not step.requested and step.gradients is not None:
        harm = f"{state.diagnosis.harm} after batch {len(step.micro_batches) - 1} of this step"
        state = _Seen(replace(state.diagnosis, harm=harm, hint=_NO_UPDATE), -1)
    buffers = components.buffers.newly_nonfinite() if may_harm else []
    seen, backward = _bad_forward(step, buffers), None
    # An earlier micro-batch may have had bad gradients, which alone would have waited for the update.
    if collapsed or stats.gradients_matter or (seen and components.scaler is None):
        backward = _bad_gradients(components, step, optimizer, stats.scale if collapsed else None)
    if backward and backward.own and not is_strict:  # a NaN loss before it has left the gradients finite
        seen = _bad_forward(step, buffers, start=backward.micro_batch)
    if backward and (seen is None or backward.micro_batch < seen.micro_batch):
        seen = backward

    has_bad_loss = not math.isfinite(stats.metrics.loss or 0)
    spoils = bool(buffers or collapsed or (is_dropped and has_bad_loss)) or any(
        map(MicroBatch.was_rejected, step.micro_batches)
    )
    if stats.suspicious and stats.gradients_matter and optimizer and not spoils:
        spoils = _spoils_update(components, optimizer, backward)
        # Another optimizer's gradients may yet be cleared. If they are not, this update is undone with the step.
        if not (spoils or is_strict or state) and not all_tensors_finite(_others_gradients(components, optimizer)):
            seen = None
    if state and not (is_strict or spoils or has_bad_loss) and optimizer and _accept_masks(components, step):
        seen, state = seen or _warning_of_nan(components, state), _bad_state(components, updated=False)
    return _agree(components, step, state or seen, is_fault=is_strict or spoils or state is not None)


def after_update(step: StepState, history: History) -> Finding | None:
    """Return the fault if an update has left a parameter or the optimizer's state non-finite."""
    return _agree(history.components, step, _bad_state(history.components, updated=True), is_fault=True)


def with_damage(components: TrainingComponents, finding: Finding) -> Finding:
    """Return a finding with whether anything is still bad, now that its step has been undone."""
    guarded = set(map(id, components.parameters()))
    others = [
        (name, p) for name, p in components.named_parameters().items() if p.requires_grad and id(p) not in guarded
    ]
    own = (
        _bad_state(components, updated=False) is not None,
        next((name for name, p in nonfinite_among(others) if has_nan(p)), None),
    )
    reports = components.ranks.gather(own).values()
    if any(damaged for damaged, _ in reports):
        return replace(finding, damaged=True)
    if name := next((name for _, name in reports if name), None):
        seen = f"{name} now holds NaN, and none of the guard's optimizers trains it."
        hint = Hint(seen, fix="pass all the optimizers to the guard, as a list.")
        return replace(finding, damaged=True, diagnosis=Diagnosis(harm=finding.harm, tensor=name, hint=hint))
    return finding


def _agree(components: TrainingComponents, step: StepState, seen: _Seen | None, *, is_fault: bool) -> Finding | None:
    place = _place(step, seen) if seen else None
    gathered = components.ranks.gather((seen, is_fault, place))
    reports = {rank: seen for rank, (seen, _, _) in gathered.items() if seen}
    if not reports:
        return None
    order = {rank: (not seen.own, seen.micro_batch) for rank, seen in reports.items()}
    ranks = tuple(rank for rank in reports if order[rank] == min(order.values()))
    diagnosis, micro_batch, value, is_own = reports[ranks[0]]
    return Finding(
        kind="fault" if any(is_fault for _, is_fault, _ in gathered.values()) else "warning",
        harm=str(diagnosis.harm),
        diagnosis=diagnosis,
        ranks=ranks if is_own or not components.reads_shards else tuple(gathered),
        micro_batch=micro_batch,
        value=value,
        place=gathered[ranks[0]][2],
    )


def _place(step: StepState, seen: _Seen) -> str | None:
    recording = step.micro_batches[seen.micro_batch].recordings.get(seen.value or "loss")
    with ignoring_failures():  # under mode="reduce-overhead", a later micro-batch has overwritten its results
        return recording.place if recording and seen.micro_batch >= 0 else None
    return None


def _spoils_update(components: TrainingComponents, optimizer: Optimizer, backward: _Seen | None) -> bool:
    if components.zero:  # its gradients cannot be read any more
        return backward is not None
    gradients = [gradient for parameter in parameters_of(optimizer) if (gradient := parameter.grad) is not None]
    return not all_tensors_finite(gradients) and not repairs_gradients(components, optimizer)


def _others_gradients(components: TrainingComponents, optimizer: Optimizer) -> list[Tensor]:
    others = [other for other in components.optimizers if other is not optimizer]
    return [gradient for other in others for p in parameters_of(other) if (gradient := p.grad) is not None]


def _accept_masks(components: TrainingComponents, step: StepState) -> bool:
    """Take -inf in a parameter as a mask, and also anything that it held from the start. Return whether any was."""
    if step.requested or components.parallel.sharding.hides_gradients:
        return False
    trained = [
        p for p, _ in nonfinite_among((p, p) for p in components.parameters() if p.requires_grad and is_ordinary(p))
    ]
    accepted = [p for p in trained if not components.masks.has_been_checked or bool((p < math.inf).all())]
    for parameter in accepted:
        components.masks.accept(parameter)
    return bool(accepted)


def _warning_of_nan(components: TrainingComponents, state: _Seen) -> _Seen | None:
    return state if any(map(has_nan, filter(components.masks.covers, components.parameters()))) else None


def _bad_state(components: TrainingComponents, *, updated: bool) -> _Seen | None:
    state = nonfinite_among(((name, label), tensor) for name, label, tensor in _state(components))
    bad = [(name, label, tensor) for (name, label), tensor in state]
    bad += [(name, name, buffer) for name, buffer in components.buffers.damaged()]
    if not bad:
        return None
    name, label, tensor = bad[0]
    diagnosis = Diagnosis(
        phase="optimizer" if updated or label != name else "parameter",
        tensor=name,
        harm=f"{label} {'came out of the update with' if updated else 'already held'} {_counts(tensor)}",
        hint=_AFTER_UPDATE if updated else Hint(_BEFORE_UPDATE, "" if has_nan(tensor) else _MASK, _CHECK_WRITES),
        cause=None if updated else "model",
        tensors=tuple(summarize(label, tensor) for _, label, tensor in bad[:_TABLE_ROWS]),
    )
    return _Seen(diagnosis, -1)


def _state(components: TrainingComponents) -> Iterator[tuple[str, str, Tensor]]:
    """Yield a parameter's name, a label and a tensor, for the trained parameters and then their state."""
    names = {id(parameter): name for name, parameter in components.named_parameters().items()}
    for name, weight in components.working_copies().items():
        yield name, name, weight
    trained = [parameter for parameter in components.parameters() if parameter.requires_grad]
    for parameter, values in zip(trained, components.masks.without(trained), strict=True):
        yield names[id(parameter)], names[id(parameter)], values
    for optimizer in components.optimizers:
        for parameter in parameters_of(optimizer):
            for key, value in leaves(optimizer.state.get(parameter)):
                if isinstance(value, Tensor):
                    yield names[id(parameter)], f"the optimizer's {key} for {names[id(parameter)]}", value


def _bad_forward(step: StepState, buffers: list[tuple[str, Tensor]], start: int = 0) -> _Seen | None:
    for index, micro_batch in enumerate(step.micro_batches):
        if index < start and math.isfinite(micro_batch.buffers) and not micro_batch.was_rejected():
            continue
        if bad := micro_batch.bad_value():
            return _Seen(Diagnosis(harm=bad[1]), index, bad[0])
        if buffers and (micro_batch is step.micro_batches[-1] or not math.isfinite(micro_batch.buffers)):
            name, buffer = buffers[0]
            table = tuple(summarize(*pair) for pair in buffers[:_TABLE_ROWS])
            harm = f"the buffer {name} holds {_counts(buffer)}"
            return _Seen(Diagnosis(phase="forward", tensor=name, harm=harm, tensors=table), index)
    return None


def _bad_gradients(
    components: TrainingComponents, step: StepState, optimizer: Optimizer | None, collapsed_scale: float | None
) -> _Seen | None:
    judged = set(map(id, parameters_of(optimizer) if optimizer and components.scaler else components.parameters()))
    named, sharding = () if components.zero else components.named_parameters().items(), components.parallel.sharding
    gradients = {name: p.grad for name, p in named if id(p) in judged and p.grad is not None}
    bad = nonfinite_among(gradients.items())
    own = read([0.0 if batch.gradients is None else batch.gradients for batch in step.micro_batches])
    first = next((index for index, total in enumerate(own) if not math.isfinite(total)), None)
    if bad:
        changed_later = first is None and step.gradients is not None and components.ranks.size == 1
        diagnosis = Diagnosis(
            harm=f"the gradient of {bad[0][0]} holds {_counts(bad[0][1])}",
            hint=_AFTER_BACKWARD if changed_later else None,
            tensors=tuple(summarize(f"{name}.grad", gradient) for name, gradient in bad[:_TABLE_ROWS]),
        )
    elif components.scaler is None and not sharding.is_flat and _clipped_away(step, list(gradients.values())):
        diagnosis = Diagnosis(harm="a gradient was not finite before it was clipped or replaced")
    elif first is not None and (collapsed_scale is not None or sharding.hides_gradients):
        diagnosis = Diagnosis(harm="a gradient is not finite")  # it may have landed in another rank's shard
    else:
        return None
    if collapsed_scale is not None:
        diagnosis = replace(diagnosis, harm=f"the loss scale has collapsed to {collapsed_scale:g} and {diagnosis.harm}")
    is_own = first is not None and not components.reads_shards
    return _Seen(diagnosis, len(step.micro_batches) - 1 if first is None else first, own=is_own)


def _clipped_away(step: StepState, gradients: list[Tensor]) -> bool:
    """Return whether gradients that are finite now were not at the end of the backward pass."""
    if step.gradients is None:
        return False
    before, now = read([step.gradients, square_sum(gradients)])
    # On an accelerator the earlier norm had no exact look, so one that still overflows is taken as large.
    return not math.isfinite(before) and not (isinstance(step.gradients, Tensor) and before == now)


def _counts(tensor: Tensor) -> str:
    return summarize("", tensor).status
