"""The exact look that a suspicious step gets: what is wrong, in which item, and on which ranks."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from surefoot._guard.evidence import Evidence, Inspector, parameters_of
from surefoot._guard.options import Options
from surefoot._guard.run import Run
from surefoot._guard.window import Fault, Item, Window
from surefoot._records import Diagnosis
from surefoot._tensors.scan import add, has_nan, is_finite, read, square_sum
from surefoot._tensors.summaries import summarize
from surefoot._tensors.trees import leaves

_TABLE_ROWS = 20
_BAD_BEFORE = (
    "It was so before this update. Check the initialisation, the checkpoint that was loaded, code that writes "
    "to it, and the hardware."
)
_MASK = " An infinity that is meant as a mask belongs in a buffer."
_BAD_AFTER = "Its gradient was finite. Check the learning rate and the optimizer's other settings."


class _Finding(NamedTuple):
    """What one rank saw."""

    diagnosis: Diagnosis
    #: The first item that shows it. Later ones may have caught it from another rank.
    item: int
    #: False for a gradient that went bad only once it was averaged or clipped.
    own: bool = True


class Examiner:
    """Turns suspicion into a `Fault`, or clears it. All ranks call it together."""

    def __init__(self, run: Run, options: Options, inspector: Inspector) -> None:
        self._run, self._options, self._inspector = run, options, inspector

    def before_update(self, window: Window, optimizer: Optimizer | None, evidence: Evidence) -> Fault | None:
        collapsed = evidence.overflow and evidence.scale <= self._options.min_scale
        if not (evidence.suspicious or collapsed):
            return None
        finding = self._bad_state(window, updated=False) or self._bad_forward(window)
        # An earlier micro-batch may have had bad gradients, which alone would have waited for the update.
        if collapsed or evidence.gradients_matter or (finding and self._run.scaler is None):
            backward = self._bad_gradients(window, optimizer, evidence.scale if collapsed else None)
            if backward and (finding is None or backward.item < finding.item):
                finding = backward
        return self._agree(finding, window, optimizer)

    def after_update(self, window: Window, optimizer: Optimizer) -> Fault | None:
        return self._agree(self._bad_state(window, updated=True), window, optimizer)

    def _agree(self, finding: _Finding | None, window: Window, optimizer: Optimizer | None) -> Fault | None:
        kept = [item.batch is not None and item.batch.recoverable() for item in window.items]
        reports = self._run.ranks.gather((finding, kept))
        findings = {rank: finding for rank, (finding, _) in reports.items() if finding}
        if not findings:
            return None
        first = min(map(_precedence, findings.values()))
        ranks = [rank for rank, finding in findings.items() if _precedence(finding) == first]
        diagnosis, item, _ = findings[ranks[0]]
        needed = slice(None) if self._run.counts_micro_batches else slice(item, item + 1)
        return Fault(
            diagnosis=diagnosis,
            item=min(max(item, 0), len(window.items) - 1),
            ranks=ranks,
            optimizer=optimizer,
            damaged=diagnosis.phase in ("parameter", "optimizer"),
            replayable=all(kept[needed] and all(kept[needed]) for _, kept in reports.values()),
        )

    def _bad_state(self, window: Window, *, updated: bool) -> _Finding | None:
        bad = [entry for entry in self._state() if not is_finite(entry[2])]
        bad += [(name, name, buffer) for name, buffer in self._run.buffers.damaged()]
        if not bad:
            return None
        name, label, tensor = bad[0]
        diagnosis = Diagnosis(
            phase="optimizer" if updated or label != name else "parameter",
            tensor=name,
            harm=f"{label} {'came out of the update with' if updated else 'already held'} {_counts(tensor)}",
            hint=_BAD_AFTER if updated else _BAD_BEFORE + ("" if has_nan(tensor) else _MASK),
            cause=None if updated else "model",
            tensors=tuple(summarize(label, tensor) for _, label, tensor in bad[:_TABLE_ROWS]),
        )
        return _Finding(diagnosis, len(window.items) - 1 if updated else -1)

    def _state(self) -> Iterator[tuple[str, str, Tensor]]:
        """Yield a parameter's name, a label and a tensor, for the trained parameters and then their state."""
        names = {id(parameter): name for name, parameter in self._run.named_parameters().items()}
        for parameter in self._run.parameters():
            if parameter.requires_grad:
                yield names[id(parameter)], names[id(parameter)], parameter
        for optimizer in self._run.optimizers:
            for parameter in parameters_of(optimizer):
                for key, value in leaves(optimizer.state.get(parameter)):
                    if isinstance(value, Tensor):
                        yield names[id(parameter)], f"the optimizer's {key} for {names[id(parameter)]}", value

    def _bad_forward(self, window: Window) -> _Finding | None:
        spoilt = self._run.buffers.spoilt()
        for index, item in enumerate(window.items):
            if harm := _bad_value(item):
                return _Finding(Diagnosis(harm=harm), index)
            if spoilt and (item is window.items[-1] or not math.isfinite(item.buffers)):
                name, buffer = spoilt[0]
                table = tuple(summarize(*pair) for pair in spoilt[:_TABLE_ROWS])
                harm = f"the buffer {name} holds {_counts(buffer)}"
                return _Finding(Diagnosis(phase="forward", tensor=name, harm=harm, tensors=table), index)
        return None

    def _bad_gradients(self, window: Window, optimizer: Optimizer | None, scale: float | None) -> _Finding | None:
        judged = {id(p): p.grad for p in self._inspector.judged_parameters(optimizer) if p.grad is not None}
        named = [(name, judged[id(p)]) for name, p in self._run.named_parameters().items() if id(p) in judged]
        bad = [(name, gradient) for name, gradient in named if not is_finite(gradient)]
        own = read([add(item.gradients) for item in window.items])
        item = next((index for index, total in enumerate(own) if not math.isfinite(total)), None)
        if bad:
            diagnosis = Diagnosis(
                harm=f"the gradient of {bad[0][0]} holds {_counts(bad[0][1])}",
                tensors=tuple(summarize(f"{name}.grad", gradient) for name, gradient in bad[:_TABLE_ROWS]),
            )
        elif self._run.scaler is None and _clipped_away(window, list(judged.values())):
            diagnosis = Diagnosis(harm="a gradient was not finite before it was clipped")
        elif item is not None and (scale is not None or self._run.parallel.sharded):
            # Under FSDP2 it may have landed in another rank's shard.
            diagnosis = Diagnosis(harm="a gradient is not finite")
        else:
            return None
        if scale is not None:
            diagnosis = replace(diagnosis, harm=f"the loss scale has collapsed to {scale:g} and {diagnosis.harm}")
        return _Finding(diagnosis, len(window.items) - 1 if item is None else item, own=item is not None)


def _precedence(finding: _Finding) -> tuple[bool, int]:
    return not finding.own, finding.item


def _bad_value(item: Item) -> str | None:
    names = [name for name, _ in item.values] + ["loss"] * len(item.implied_losses)
    values = read([*(value for _, value in item.values), *item.implied_losses])
    for name, value in zip(names, values, strict=True):
        if not math.isfinite(value):
            label = "the loss" if name == "loss" else f"the metric {name}"
            return f"{label} is {'NaN' if math.isnan(value) else f'{value:+}'}"
    return None


def _clipped_away(window: Window, gradients: list[Tensor]) -> bool:
    """Return whether gradients that are finite now were not at the end of the backward pass."""
    own = add(window.gradients())
    before, now = read([own, square_sum(gradients)])
    # On an accelerator the earlier norm had no exact look, so one that still overflows is taken as large.
    return not math.isfinite(before) and not (isinstance(own, Tensor) and before == now)


def _counts(tensor: Tensor) -> str:
    return summarize("", tensor).status
