"""`check_gradients`: checks in the widest type, looks again where the model's own differs, and reports."""

import logging
import math
import sys
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from rich.console import Console
from torch import nn

from surefoot._errors import GradientCheckError
from surefoot._gradients.blame import find_culprits
from surefoot._gradients.display import render
from surefoot._gradients.examination import examine
from surefoot._gradients.judge import Judge
from surefoot._gradients.options import MethodName, Options, select
from surefoot._gradients.progress import Meter
from surefoot._gradients.replica import LossFn, Problem, Replica, replicate
from surefoot._gradients.report import Culprit, GradientReport, TensorCheck, Verdict
from surefoot._gradients.search import Finding, check_direction, check_entries
from surefoot._gradients.widths import Baseline, widest_replica
from surefoot._tensors.layouts import dtype_name
from surefoot._tensors.losses import require_loss_fn

logger = logging.getLogger("surefoot")

# The search's budget: so many wrong entries per tensor, and only one once so many passes have gone on it.
_ENTRIES_PER_TENSOR = 8
_SEARCH_PASSES = 1000
_SPLITS = 3


def check_gradients(
    model: nn.Module,
    batch: Any,
    loss_fn: LossFn,
    *,
    method: MethodName = "directions",
    step_size: float | None = None,
    only: str | Sequence[str] | None = None,
    verbose: bool = False,
    error_on_failure: bool = False,
) -> GradientReport:
    """Compare the gradients of `loss_fn(model, batch)` with finite differences.

    Every parameter that requires gradients is checked, and every such tensor in the batch. The check works
    on copies, in float64 where the model allows it: the model, its gradients, the batch and the random
    generators are left as they were, however it ends. A report that is not ok is logged as a warning.

    Args:
        method: "directions" tries one random direction per tensor, and halves it down to the wrong entries.
            "entries" takes four forward passes for every entry.
        step_size: The step to try first; others follow if it cannot settle the matter. None or 0 chooses one.
        only: Names or shell-style patterns of the tensors to check, such as "encoder.*" or "batch.0".
        verbose: Print the report, with every tensor and every entry that was compared.
        error_on_failure: Raise `GradientCheckError`, an `AssertionError`, unless the report is ok.
    """
    options = Options(method=method, step_size=step_size, only=only, verbose=verbose, error_on_failure=error_on_failure)
    model = _checkable(model)
    require_loss_fn(loss_fn)
    with Meter() as meter, _uncompiled():
        report = _Check(Problem(model, batch, loss_fn, meter.count_pass), options, meter).run()
    if verbose:
        Console().print(render(report, verbose=True))
    if error_on_failure and not report.ok:
        raise GradientCheckError(str(report), report)
    if not verbose and not report.ok:
        logger.warning("%s", report)
    return report


def _checkable(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model must be a torch.nn.Module, not {type(model).__name__}. "
            "To check a function alone, pass nn.Module() and put the function's inputs in the batch."
        )
    if isinstance(model, nn.parallel.DistributedDataParallel):
        model = model.module  # so that no pass waits for the other ranks
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter) or parameter.is_meta:
            raise ValueError(f"{name} has no values yet. Load the model, or run a lazy one once, first.")
        if hasattr(parameter, "device_mesh"):
            raise ValueError(f"{name} is sharded across ranks. Check the model before it is sharded.")
    return model


def _uncompiled() -> AbstractContextManager[Any]:
    # Asking would import the compiler, which takes seconds; and if it is not imported, nothing is compiled.
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


class _Check:
    def __init__(self, problem: Problem, options: Options, meter: Meter) -> None:
        self._problem, self._options, self._meter = problem, options, meter
        self._checks: dict[str, TensorCheck] = {}
        self._culprits: list[Culprit] = []
        self._notes: list[str] = []
        self._search_passes = 0

    def run(self) -> GradientReport:
        with replicate(self._problem, None) as own:
            names = select([*(target.name for target in own.targets), *own.unsupported], self._options.only)
            baseline = Baseline.measure(own)
        for name in names:  # fixes the order, and stands for the tensors that are no targets
            self._doubt(name, "only dense and COO tensors can be checked")
        del own  # its copy of the model
        if math.isfinite(baseline.loss):
            dtype = self._check_all(baseline)
        else:
            dtype = baseline.dtype
            for name in names:
                self._doubt(name, f"the loss is {baseline.loss}; surefoot.diagnose can say why")
        return GradientReport(
            tensors=tuple(self._checks.values()),
            culprits=tuple(dict.fromkeys(self._culprits)),
            loss=baseline.loss,
            dtype=dtype_name(dtype),
            forward_passes=self._meter.passes,
            notes=tuple(self._notes),
        )

    def _check_all(self, baseline: Baseline) -> torch.dtype:
        with widest_replica(self._problem, baseline, self._notes) as wide:
            width, departures = wide.width, baseline.departures(wide) if wide.width else {}
            same_loss = abs(wide.value - baseline.loss) < baseline.slack * abs(baseline.loss)
            self._checks |= {check.name: check for check in self._examine(wide, self._checks, persist=True)}
        del wide
        self._blame(width, self._named("failed"))
        if not baseline.connected:
            for name in self._named("ok"):
                self._doubt(name, "the loss gives no tensor a gradient, so there is nothing to compare")
        departures = {name: departures[name] for name in self._named("ok") if name in departures}
        departures = baseline.unexplained(self._problem, departures, torch.finfo(baseline.dtype).eps)
        doubtful = {name: departures[name] for name in self._recheck(departures, dtype_name(baseline.dtype))}
        self._weigh(doubtful, baseline, comparable=same_loss and not baseline.random)
        return width or baseline.dtype

    def _recheck(self, names: Collection[str], dtype: str) -> list[str]:
        """Check in the model's own type, and return the tensors that could not be judged there."""
        if not names:
            return []
        with replicate(self._problem, None) as own:
            own.differentiate()
            checks = self._examine(own, names, persist=False)
        failed = {c.name: replace(c, summary=f"{c.summary}; only in {dtype}") for c in checks if c.verdict == "failed"}
        self._checks |= failed
        self._blame(None, failed)
        return [check.name for check in checks if check.verdict == "inconclusive"]

    def _weigh(self, doubtful: dict[str, float], baseline: Baseline, *, comparable: bool) -> None:
        """Withdraw the pass of a gradient that differs in the model's own type, although the loss does not."""
        dtype = dtype_name(baseline.dtype)
        if comparable:
            # Autocast and casts inside the model round more coarsely than the parameters' type.
            doubtful = baseline.unexplained(self._problem, doubtful, torch.finfo(torch.bfloat16).eps)
            for name in [name for name, gap in doubtful.items() if baseline.is_gross(name, gap)]:
                reason = f"right in a wider type, but in {dtype} it differs by more than rounding explains"
                self._doubt(name, f"{reason}, and there the noise is too large to judge by")
                del doubtful[name]
        if doubtful:
            self._notes.append(
                f"In {dtype} the gradients of {len(doubtful):,} of the tensors, such as {next(iter(doubtful))}, "
                "come out differently, and could not be judged. Rounding and random numbers can cause that."
            )

    def _named(self, verdict: Verdict) -> list[str]:
        return [name for name, check in self._checks.items() if check.verdict == verdict]

    def _doubt(self, name: str, reason: str) -> None:
        self._checks[name] = TensorCheck(name, "inconclusive", reason)

    def _examine(self, replica: Replica, names: Collection[str], *, persist: bool) -> list[TensorCheck]:
        targets = [target for target in replica.targets if target.name in names]
        checks: list[TensorCheck] = []
        self._meter.show("Checking gradients", 0, len(targets))
        method = partial(self._method, splits=_SPLITS if persist else 0)
        for check in examine(replica, targets, method, self._options.step_size, retry=persist):
            checks.append(check)
            self._meter.show("Checking gradients", len(checks), len(targets))
        return checks

    def _method(self, judge: Judge, generator: torch.Generator, *, splits: int) -> Finding:
        if self._options.method == "entries":
            return check_entries(judge)
        before = self._meter.passes
        limit = _ENTRIES_PER_TENSOR if self._search_passes < _SEARCH_PASSES else 1
        finding = check_direction(judge, generator, limit=limit, splits=splits)
        if finding.wrong:
            self._search_passes += self._meter.passes - before
        return finding

    def _blame(self, width: torch.dtype | None, failed: Collection[str]) -> None:
        if not failed:
            return
        self._meter.show("Finding where the error enters", 0, len(failed))
        with replicate(self._problem, width) as replica:
            self._culprits += find_culprits(replica, failed)
