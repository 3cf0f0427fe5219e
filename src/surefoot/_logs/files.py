"""Finds a run's log and hands it to the reader of its format."""

import re
from pathlib import Path

from surefoot._errors import UsageError
from surefoot._logs.columns import Columns
from surefoot._logs.console import read_console
from surefoot._logs.curve import Curve
from surefoot._logs.delimited import find_header, read_delimited
from surefoot._logs.json_logs import read_json
from surefoot._logs.mlflow import is_metric_file, read_metric_files, spread_values
from surefoot._logs.names import GUARD_SKIPS, Choice, choose, is_loss, is_loss_value
from surefoot._logs.rows import Blank, training_rows
from surefoot._logs.runs import Repeats, split_runs
from surefoot._logs.skips import read_counts, skips_failure

MAX_BYTES = 512 * 2**20
FORMATS = (
    "console output with names and values (nanoGPT, Hugging Face, Megatron, mmengine, Keras), CSV, TSV, JSON Lines, "
    "trainer_state.json, a Keras history in JSON, MLflow's metric files and TensorBoard event files"
)

_IN_FOLDER = ("trainer_state.json", "metrics.csv", "*tfevents*", "metrics")
_LOSSES_IN_A_TITLE = 2  # a table may have a line like "Final loss: 0.3" above it
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')


def read_runs(
    path: Path,
    *,
    step: str | None = None,
    loss: str | None = None,
    grad_norm: str | None = None,
    by: str | None = None,
    repeats: Repeats | None = None,
    blank: Blank | None = None,
) -> list[Curve]:
    """Read a log, or the log in a folder. Columns that are not named are found by their names."""
    try:
        columns = _read(_files(path), Choice(step, loss, grad_norm, by))
        spread_values(columns)
        counts = read_counts(columns)
        if _has_only_skips(columns):
            return [Curve.without_losses(f"run {n}" * (len(counts) > 1), own) for n, own in enumerate(counts, 1)]
        return split_runs(training_rows(columns, blank), repeats, counts)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    except UsageError as error:
        raise UsageError(f"Cannot read {path}: {error}") from error


def _has_only_skips(columns: Columns) -> bool:
    """Say whether a run has skipped so many steps that it never logged a loss."""
    has_loss = any(is_loss(name, columns.asked) for name in columns.counts())
    return not has_loss and any(map(skips_failure, read_counts(columns)))


def _files(path: Path) -> dict[str, Path]:
    """Return the log's files. Those of MLflow go by the names of their metrics."""
    if not path.is_dir():
        return {path.name: path}
    for pattern in _IN_FOLDER[:-1]:
        if found := sorted(path.glob(pattern)):  # event files are named by their time of creation
            return {file.name: file for file in found}
    metrics = path if path.resolve().name == "metrics" else path / "metrics"
    if found := sorted(file for file in metrics.rglob("*") if file.is_file()):
        return {file.relative_to(metrics).as_posix(): file for file in found}
    below = [found for pattern in _IN_FOLDER for found in path.glob(f"*/{pattern}")]
    advice = f" The newest one level down is {max(below, key=lambda found: found.stat().st_mtime)}." if below else ""
    raise UsageError(f"this folder holds no trainer_state.json, metrics.csv, event file or MLflow metrics.{advice}")


def _read(files: dict[str, Path], asked: Choice) -> Columns:
    paths = list(files.values())
    if (size := sum(path.stat().st_size for path in paths)) > MAX_BYTES:
        raise UsageError(f"it is too large: {size / 2**20:,.0f} MiB, and the limit is {MAX_BYTES >> 20} MiB.")
    if not all(path.is_file() for path in paths):
        raise UsageError("it is not a regular file.")
    if "tfevents" in paths[0].name:
        from surefoot._logs.event_files import read_event_files

        return read_event_files(paths, asked)
    texts = {name: path.read_text(encoding="utf-8-sig", errors="replace") for name, path in files.items()}
    if len(texts) > 1:
        return read_metric_files(texts, asked)
    [(name, text)] = texts.items()
    return _read_text(name, text, asked)


def _read_text(name: str, text: str, asked: Choice) -> Columns:
    if not text or text.isspace():
        raise UsageError("it is empty.")
    if "\0" in text[:4096]:  # further on, they are what a crash leaves in a log on a network disk
        raise UsageError(f"it holds null bytes, so it is not UTF-8 text. These formats are read: {FORMATS}.")
    if is_metric_file(text):
        return read_metric_files({name: text}, asked._replace(loss=asked.loss or name))
    if name.lower().endswith((".json", ".jsonl", ".ndjson")) or _is_json(text):
        return read_json(text, asked)
    header = find_header(text, asked)
    if header.is_clear:
        return read_delimited(text, header, asked)
    console = read_console(text, asked)
    counts = console.counts()
    losses = sum(counts[name] for name in counts if (is_loss(name, asked) if asked.loss else is_loss_value(name)))
    if losses > _LOSSES_IN_A_TITLE or GUARD_SKIPS in counts:
        return console
    try:
        table = read_delimited(text, header, asked)
        spread_values(table)
        if not _has_only_skips(table):
            choose(table, table.counts(), asked)
    except UsageError as error:
        if losses:
            return console
        raise UsageError(
            f"read as a table, {error}\nIf it is console output, name the loss with --loss. "
            f"These formats are read: {FORMATS}."
        ) from error
    return table


def _is_json(text: str) -> bool:
    """Console output may start with a configuration in JSON, but does not end like JSON too."""
    return bool(_JSON_START.match(text)) and text.rstrip().rpartition("\n")[2].lstrip()[0] in "{}[]"
