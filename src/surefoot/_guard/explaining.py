"""Repeats a faulty step to learn where the fault came from. Nothing that fails here reaches the run."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from torch.optim import Optimizer

from surefoot._diagnosis import NOT_REPRODUCED, Trace, diagnose
from surefoot._guard.run import Run
from surefoot._guard.window import Window
from surefoot._records import Diagnosis

logger = logging.getLogger("surefoot")


@contextmanager
def logged_failure() -> Iterator[None]:
    try:
        yield
    except Exception:
        logger.warning("The fault could not be diagnosed. What the guard saw still stands.", exc_info=True)


class Replay:
    """One repeat of a faulty step, and what it found on this rank."""

    def __init__(self, run: Run, window: Window) -> None:
        assert window.fault
        self._run, self._fault = run, window.fault
        self._batches = [item.batch for item in window.items]
        self._trace: Trace | None = None
        self._tracing = ExitStack()
        self._found: Diagnosis | None = None
        #: Whether the repeat got as far as the fault had.
        self._complete = False
        self._observes_metrics = False

    def repeat(self) -> Iterator[Any]:
        """Yield the faulty item with a trace running; for a loop that counts micro-batches, its whole window."""
        culprit = self._batches[self._fault.item]
        with self._run.parallel.isolated():
            for batch in self._batches if self._run.counts_micro_batches else [culprit]:
                assert batch
                again = batch.recover()
                batch.random_state.restore()
                if batch is culprit:
                    self._run.drop_gradients()
                    with logged_failure():
                        self._trace = self._tracing.enter_context(Trace(self._run.model, batch.data_of(again)))
                yield again
                self.finish_trace(complete=True)

    def call(self, loss_fn: Callable[[Any], Any]) -> None:
        """Call `loss_fn(batch)` as often as it takes to confirm the samples, or once if ranks must keep in step."""
        run, culprit = self._run, self._batches[self._fault.item]
        assert culprit
        if run.ranks.size == 1:
            culprit.random_state.restore()
            with logged_failure():
                optimizers = self._optimizers() or None
                self._found = diagnose(run.model, culprit.recover(), lambda _, b: loss_fn(b), optimizer=optimizers)
                self._complete = True
            if self._found or not self._observes_metrics:  # `diagnose` knows only the loss
                return
        for batch in self.repeat():
            with logged_failure():
                loss = loss_fn(batch)
                self.observe("loss", loss)
                loss.backward()
                self.finish_trace(complete=True)
            self.finish_trace(complete=False)

    def observe(self, name: str, value: Any) -> None:
        self._observes_metrics |= name != "loss"
        if self._trace:
            with logged_failure():
                self._trace.observe(name, value)

    def reach(self, optimizer: Optimizer) -> None:
        """Note that an update is being withheld, while its gradients are still there."""
        if optimizer is self._fault.optimizer:
            self._settle(complete=True)

    def finish_trace(self, *, complete: bool) -> None:
        self._settle(complete=complete)
        self._tracing.close()

    def _settle(self, *, complete: bool) -> None:
        trace, self._trace = self._trace, None
        if trace:
            with logged_failure():
                trace.settle()
                self._found = trace.explain(self._optimizers())
                self._complete = complete

    def _optimizers(self) -> list[Optimizer]:
        fault = self._fault
        return [fault.optimizer] if fault.optimizer and fault.diagnosis.phase == "optimizer" else []

    def report(self, *, together: bool) -> None:
        """Add what was found to the fault. With `together`, every rank gets the account of the first culprit."""
        fault, ranks = self._fault, self._run.ranks
        own = (self._found, self._complete)
        reports = ranks.gather(own) if together else {ranks.rank: own}
        origins = {rank: found for rank, (found, _) in reports.items() if found and found.phase}
        if origins:
            if together and all(complete for _, complete in reports.values()):
                fault.ranks = [rank for rank in fault.ranks if rank in origins] or list(origins)
            found = next((origins[rank] for rank in fault.ranks if rank in origins), None)
            if found:
                seen = fault.diagnosis
                fault.diagnosis = replace(found, harm=seen.harm, tensors=found.tensors or seen.tensors)
        elif all(reports.get(rank) == (None, True) for rank in fault.ranks):
            fault.diagnosis = replace(fault.diagnosis, reproduced=False, cause="transient", hint=NOT_REPRODUCED)
