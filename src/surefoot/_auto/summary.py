"""What was guarded and what happened, in a few lines. It refers to no model."""

import logging
import os
import shlex
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from surefoot._failures import failures, ignoring_failures
from surefoot._patching import ignore
from surefoot._records import Row, Status, Totals, Verdicts
from surefoot._records.rows import row_counts
from surefoot._records.text import counted, printable, short_path
from surefoot._records.verdicts import FINITE

if TYPE_CHECKING:
    from surefoot._auto.run_records import RunRecords
    from surefoot._incidents.log import IncidentLog

logger = logging.getLogger("surefoot")

_MAX_ROWS, _MAX_DATASETS = 5, 5
_NOTHING = (
    "nothing was guarded, because no torch.optim optimizer stepped in this process. "
    "An update that is written by hand cannot be guarded."
)


class Summary:
    """Is false until a guard has seen a step or an incident, or has been refused."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options, self.rank = options, 0
        self._records: RunRecords | None = None
        #: The log of each guard, by what it guards. A sweep has many under one name.
        self._logs: dict[str, list[IncidentLog]] = {}
        self._verdicts: list[Verdicts] = []
        self.refusals: dict[str, str] = {}
        #: Is told when a run has first tried or made an update, has been lost, or has recovered.
        self.on_change: Callable[[IncidentLog], None] = ignore

    def add(self, name: str, log: "IncidentLog", verdicts: Verdicts) -> None:
        self._logs.setdefault(name, []).append(log)
        self._verdicts.append(verdicts)
        log.name, log.on_change = name, self.on_change
        self._run_records().add(log, self.refusals)

    def runs(self) -> list["IncidentLog"]:
        """Return the logs of the guards whose optimizers have been asked for an update."""
        return [log for logs in self._logs.values() for log in logs if log.has_updated is not None]

    def close_logs(self) -> None:
        """Make the records on disk final, also those of guards that are still open."""
        for logs in self._logs.values():
            for log in logs:
                log.close()
        self.close()

    def close(self) -> None:
        if self._records:
            self._records.close()

    @property
    def is_first_rank(self) -> bool:
        dist = sys.modules.get("torch.distributed")
        rank = dist.get_rank() if dist and dist.is_available() and dist.is_initialized() else self.rank
        return rank == 0 and os.environ.get("RANK", "0") == "0"

    def _run_records(self) -> "RunRecords":
        from surefoot._auto.run_records import RunRecords  # imports torch

        self._records = self._records or RunRecords(self._options)
        return self._records

    @contextmanager
    def noting_refusal(self, name: str) -> Iterator[None]:
        """Let the program go on unguarded if a guard cannot be built."""
        try:
            yield
        except failures() as error:
            self.refuse(name, str(error))

    def refuse(self, name: str, reason: str) -> None:
        """Say it at once too, since the end of the run is too late to do anything about it."""
        if name not in self.refusals:
            logger.warning("surefoot: %s", printable(f"{name} is not guarded: {reason}"))
            with ignoring_failures():  # the reason may be that surefoot cannot load here
                if self.is_first_rank:
                    self._run_records().refuse(name, reason)
        self.refusals[name] = reason

    def _used(self) -> dict[str, list["IncidentLog"]]:
        used = {
            name: [log for log in logs if log.counts["steps"] or log.incidents] for name, logs in self._logs.items()
        }
        return {name: logs for name, logs in used.items() if logs}

    def __bool__(self) -> bool:
        return bool(self.refusals or self._used())

    def __str__(self) -> str:
        lines = [_describe(name, logs) for name, logs in self._used().items()]
        lines += [_checked(self._verdicts)] * bool(lines)
        lines += [f"{name} was not guarded: {reason}" for name, reason in self.refusals.items()]
        return printable("\n".join(f"surefoot: {line}" for line in lines or [_NOTHING]))


def _describe(name: str, logs: list["IncidentLog"]) -> str:
    counts: Counter[str] = sum((Counter(log.counts) for log in logs), Counter())
    incidents = [incident for log in logs for incident in log.incidents if incident.action != "record"]
    warnings = Counter(incident.kind for incident in incidents if incident.action == "warn")
    events = [str(Totals.of_all([log.totals for log in logs]))] * bool(counts["dropped_samples"])
    events += [f"{counts['skips']:,} skipped"] * bool(counts["skips"])
    events += [counted(counts["rollbacks"], "rollback")] * bool(counts["rollbacks"])
    events += [counted(number, kind) for kind, number in warnings.items()]
    events += [f"stopped at step {incident.step}" for incident in incidents if incident.action == "stop"][-1:]
    for state, number in (
        ("lost" if len(logs) > 1 else "is lost", sum(log.is_lost for log in logs)),
        ("made no update", sum(log.has_updated is False and not log.is_lost for log in logs)),
    ):
        events += [f"{counted(number, 'run') if len(logs) > 1 else 'the run'} {state}"] * bool(number)
    runs = f" in {len(logs):,} runs" * (len(logs) > 1)
    outcome = ", ".join(events) or "nothing was reported"
    lines = [f"guarded {name} for {counted(counts['steps'], 'step')}{runs}: {outcome}."]
    lines += [log.unguarded for log in logs if log.unguarded][:1]
    lines += _bad_rows(logs)
    if folder := next((incident.directory for incident in reversed(incidents) if incident.directory), None):
        lines.append(f"For the details, run: surefoot show {shlex.quote(short_path(folder.parent))}")
    return "\n  ".join(lines)


def _checked(runs: list[Verdicts]) -> str:
    titles = [title for verdicts in runs for title, verdict in verdicts.items() if verdict.status >= Status.PASSED]
    checked = ", ".join(dict.fromkeys([FINITE, *titles]))
    return f"checked: {checked}. Other mistakes would go unnoticed."


def _bad_rows(logs: list["IncidentLog"]) -> list[str]:
    """Return a line for each dataset."""
    from surefoot._incidents import BadRows  # imports pydantic, which a program that trains nothing does not need

    by_dataset: dict[str | None, list[Row]] = {}
    for row in BadRows(row for log in logs for row in log.bad_samples):
        by_dataset.setdefault(row.dataset, []).append(row)
    lines = [
        f"Bad dataset rows: {row_counts(rows, _MAX_ROWS)}." + f" Rows are counted in {dataset}." * bool(dataset)
        for dataset, rows in by_dataset.items()
    ]
    more = len(lines) - _MAX_DATASETS
    return lines[:_MAX_DATASETS] + [f"There are bad rows in {counted(more, 'more dataset')}."] * (more > 0)
