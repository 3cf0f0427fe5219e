"""Finds a run's log and hands it to the reader of its format."""

from pathlib import Path

from surefoot._errors import UsageError
from surefoot._logs.columns import Columns
from surefoot._logs.curve import Curve, assemble
from surefoot._logs.delimited import read_delimited
from surefoot._logs.json_logs import read_json
from surefoot._logs.names import Choice

MAX_BYTES = 512 * 2**20

_IN_FOLDER = ("trainer_state.json", "metrics.csv", "*tfevents*")


def read_curve(path: Path, *, step: str | None = None, loss: str | None = None, grad_norm: str | None = None) -> Curve:
    """Read a log, or the log in a folder. Columns that are not named are found by their names."""
    try:
        return assemble(_read(_files(path), Choice(step, loss, grad_norm)))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"Cannot read {path}: it is not UTF-8 text. Unpack it, or save it as UTF-8.") from error
    except UsageError as error:
        raise UsageError(f"Cannot read {path}: {error}") from error


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    for pattern in _IN_FOLDER:
        if found := sorted(path.glob(pattern)):  # event files are named by their time of creation
            return found
    below = [found for pattern in _IN_FOLDER for found in path.glob(f"*/{pattern}")]
    advice = f" The newest one level down is {max(below, key=lambda found: found.stat().st_mtime)}." if below else ""
    raise UsageError(f"this folder holds no trainer_state.json, metrics.csv or TensorBoard event file.{advice}")


def _read(paths: list[Path], asked: Choice) -> Columns:
    if (size := sum(path.stat().st_size for path in paths)) > MAX_BYTES:
        raise UsageError(f"it is too large: {size / 2**20:,.0f} MiB, and the limit is {MAX_BYTES >> 20} MiB.")
    if not all(path.is_file() for path in paths):
        raise UsageError("it is not a regular file.")
    if "tfevents" in paths[0].name:
        from surefoot._logs.event_files import read_event_files

        return read_event_files(paths, asked)
    text = paths[0].read_text(encoding="utf-8-sig")
    if not text or text.isspace():
        raise UsageError("it is empty.")
    if "\0" in text:
        raise UsageError("it holds null bytes, so it is not a text log.")
    is_json = paths[0].suffix.lower() in (".json", ".jsonl", ".ndjson") or text.lstrip().startswith(("{", "[{"))
    return read_json(text, asked) if is_json else read_delimited(text, asked)
