"""Run records in words, for the terminal and the page."""

from collections.abc import Sequence
from datetime import datetime, timezone

from surefoot._records import RunRecord
from surefoot._records.run import WRITE_SECONDS
from surefoot._records.text import counted, short_path
from surefoot._report.tables import Table, table_of

NONE = "No run is recorded here. Under surefoot run each one is."

_MAX_EARLIER = 20
# A loaded machine writes late, and its clock may differ from the reader's.
_MISSED_WRITES = 10


def headline(run: RunRecord) -> str:
    """Return "Healthy: Net (AdamW) in train.py"."""
    runs = f"{run.runs:,} runs of " * (run.runs != 1)
    return f"{_state(run).capitalize()}: {runs}{run.name}{f' in {run.script}' * bool(run.script)}"


def details(run: RunRecord) -> list[str]:
    lines = [run.reason] if run.reason else []
    if run.steps:
        lines.append(f"{_counts(run)}.")
    if run.last_good_checkpoint:
        after = f", after {counted(run.checkpoint_step, 'step')}" if run.checkpoint_step else ""
        lines.append(f"Last good checkpoint: {short_path(run.last_good_checkpoint)}{after}.")
    end = "Ended" if run.has_ended and run.steps else "Last written"
    lines.append(f"{'Resumed' if run.resumes else 'Started'} {_time(run.started_at)} on {run.host}.")
    lines[-1] += f" {end} {_time(run.written_at)}, {_age(run)}."
    if is_silent(run):
        lines.append(f"A live run writes every {WRITE_SECONDS} seconds, so this one was killed or is suspended.")
    return lines


def earlier(runs: Sequence[RunRecord]) -> Table:
    """All but the latest run, newest first. Of too many, the healthy ones are left out first."""
    others = list(reversed(runs[:-1]))
    shown = {run.id for run in sorted(others, key=lambda run: run.verdict == "healthy")[:_MAX_EARLIER]}
    rows: list[tuple[str, ...]] = [
        (_time(run.started_at), headline(run), _counts(run) if run.steps else "") for run in others if run.id in shown
    ]
    if more := len(others) - len(rows):
        rows.append(("", f"and {more:,} more: see surefoot show --json", ""))
    return table_of(("Started", "Run", "Steps"), rows)


def is_silent(run: RunRecord) -> bool:
    """Return whether a run has stopped writing its record without having ended."""
    return not run.has_ended and _seconds_since(run) > _MISSED_WRITES * WRITE_SECONDS


def _state(run: RunRecord) -> str:
    if run.verdict != "running":
        return run.verdict
    return f"{'unfinished' if is_silent(run) else 'running'}, {run.outcome} so far"


def _counts(run: RunRecord) -> str:
    others = [f"{counted(run.skips, 'step')} skipped"] * bool(run.skips)
    others += [
        counted(number, noun) for number, noun in ((run.rollbacks, "rollback"), (run.warnings, "warning")) if number
    ]
    return "; ".join([str(run.totals), *others])


def _seconds_since(run: RunRecord) -> float:
    return max(datetime.now(timezone.utc).timestamp() - run.written_at.timestamp(), 0)


def _age(run: RunRecord) -> str:
    seconds = _seconds_since(run)
    units = (("day", 86400), ("hour", 3600), ("minute", 60))
    unit, length = next((each for each in units if seconds >= 2 * each[1]), ("second", 1))
    return f"{counted(int(seconds // length), unit)} ago"


def _time(time: datetime) -> str:
    return f"{time.astimezone():%Y-%m-%d %H:%M %Z}"
