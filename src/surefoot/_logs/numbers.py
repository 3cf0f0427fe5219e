"""Turns cells into numbers, as people and spreadsheets write them."""

import re
import reprlib
from typing import Any

BLANKS = frozenset({"", "-", "NA", "N/A", "n/a", "#N/A", "None", "null", "NULL"})
LARGEST_STEP = 2**53

_GROUPED = re.compile(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
_GROUPED_BY_POINTS = re.compile(r"-?[1-9]\d{0,2}(\.\d{3})+,\d+")
_SPACED = re.compile(r"(?<=\d)[ '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}](?=\d{3}\b)")
_ONLY_DECIMAL = re.compile(r"\b0,\d|\d,\d{4}")
_PRINTED_SCALAR = re.compile(r"(?:tensor|array|np\.\w+)\(\[?([^,\])]+)")


def is_number(text: str) -> bool:
    """Say whether text is a number, with either decimal mark, or as Python prints a tensor or a NumPy scalar."""
    if scalar := _PRINTED_SCALAR.match(text):
        text = scalar[1]
    try:
        float(text.replace(",", "."))
    except ValueError:
        return False
    return True


def has_decimal_commas(text: str) -> bool:
    """Say whether some comma between digits cannot be one that groups thousands."""
    return "," in text and bool(_ONLY_DECIMAL.search(text))


def to_number(cell: Any, decimal_comma: bool) -> float:
    """Return a cell's value, or raise a ValueError that says what is wrong with it."""
    try:
        if type(cell) is not bool:
            return float(cell)
    except (ValueError, TypeError, OverflowError):
        pass
    text = _SPACED.sub("", cell).replace("\N{MINUS SIGN}", "-") if isinstance(cell, str) else ""
    if scalar := _PRINTED_SCALAR.match(text):
        text = scalar[1]
    elif _GROUPED_BY_POINTS.fullmatch(text):
        text = text.replace(".", "")
    elif not decimal_comma and _GROUPED.fullmatch(text):
        if text.count(",") == 1 and "." not in text:
            raise ValueError(f"the comma in {cell!r} could mark decimals or thousands; write it without one")
        text = text.replace(",", "")
    if not is_number(text):
        raise ValueError(f"{reprlib.repr(cell)} is not a number")
    return float(text.replace(",", "."))


def to_step(cell: Any, decimal_comma: bool) -> int:
    """Return a cell's value as a whole number, or raise a ValueError."""
    if type(cell) is str and "," in cell and not decimal_comma and _GROUPED.fullmatch(cell):
        cell = cell.replace(",", "")
    value = to_number(cell, decimal_comma)
    if not (value.is_integer() and abs(value) <= LARGEST_STEP):
        raise ValueError(f"{reprlib.repr(cell)} is not a step number; choose another column with --step")
    return int(value)
