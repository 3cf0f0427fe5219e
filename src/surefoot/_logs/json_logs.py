"""Reads JSON Lines, transformers' trainer_state.json, a JSON list of rows, and a Keras history."""

import json
from itertools import zip_longest
from typing import Any

from surefoot._errors import UsageError
from surefoot._logs.columns import Columns, limit_rows
from surefoot._logs.names import Choice


def read_json(text: str, asked: Choice) -> Columns:
    """Read one JSON document, or one object a line."""
    try:
        return _read_lines(text, asked) if _is_lines(text) else _read_document(json.loads(text), asked)
    except json.JSONDecodeError as error:
        raise UsageError(f"line {error.lineno} is not valid JSON: {error.msg}.") from error
    except ValueError as error:
        raise UsageError("it holds a number with too many digits.") from error
    except RecursionError as error:
        raise UsageError("its JSON is nested too deeply.") from error


def _is_lines(text: str) -> bool:
    first = text.lstrip().partition("\n")[0].rstrip()
    return first.startswith("{") and first.endswith("}") and first != text.strip()


def _read_lines(text: str, asked: Choice) -> Columns:
    limit_rows(text.count("\n"))
    lines = text.split("\n")
    columns = Columns(asked, "line")
    decode = json.JSONDecoder().decode
    for place, line in enumerate(lines, 1):
        if not line or line.isspace():
            continue
        try:
            _add(columns, place, decode(line))
        except json.JSONDecodeError as error:
            if place < len(lines) or not columns or not line.startswith("{"):
                raise UsageError(f"line {place} is not valid JSON: {error.msg}.") from error
            columns.notes.append(f"Line {place}, the last, is cut short and was left out.")
    return columns


def _read_document(document: Any, asked: Choice) -> Columns:
    if isinstance(document, dict):
        document = document.get("log_history", document.get("history", document))
    entries = _rows_of(document) if isinstance(document, dict) else document
    if not isinstance(entries, list):
        raise UsageError("it is JSON, but holds neither a list of rows nor a list for each metric.")
    limit_rows(len(entries))
    columns = Columns(asked, "entry")
    for place, entry in enumerate(entries, 1):
        _add(columns, place, entry)
    return columns


def _rows_of(history: dict[str, Any]) -> list[dict[str, Any]]:
    """Turn a list for each metric into one row per epoch. pandas writes a list as an object with numbered keys."""
    lists = {
        name: list(values.values()) if isinstance(values, dict) else values
        for name, values in history.items()
        if isinstance(values, list) or (isinstance(values, dict) and all(map(str.isdigit, values)))
    }
    if not any(lists.values()):
        return [history]
    rows = enumerate(zip_longest(*lists.values()), 1)
    return [{"epoch": number} | dict(zip(lists, row, strict=True)) for number, row in rows]


def _add(columns: Columns, place: int, record: Any) -> None:
    if not isinstance(record, dict):
        raise UsageError(f"{columns.unit} {place} is not a JSON object.")
    columns.add_record(place, record)
