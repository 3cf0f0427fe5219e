"""Reads console output: lines of names and values, such as `iter 10: loss 2.31, time 35ms`."""

import re
from functools import lru_cache

from surefoot._logs.columns import Columns, limit_rows
from surefoot._logs.names import (
    GUARD_SKIPS,
    GUARD_STEPS,
    Choice,
    epoch_column,
    is_loss,
    is_loss_value,
    split_of,
    step_column,
)

_WORD = r"[A-Za-z_][\w./-]*"
_NOT_FINITE = r"(?i:nan|inf|infinity)\b(?! iterations)"
_NUMBER = rf"[-+]?(?:(?:\d{{1,3}}(?:,\d{{3}})+|\d+)(?:\.\d+)?(?:[eE][-+]?\d+)?|\.\d+|{_NOT_FINITE})"
_PAIR = re.compile(
    rf"(?<![\w./])({_WORD}(?: (?!{_NOT_FINITE}|is ){_WORD}){{0,4}})"  # a name of up to five words
    r"(?:\(\w+\)| is)?[ \t:='\"\[]+(?:(?:tensor|np\.\w+)\(\[?)?"  # as in `Epoch(train) [3]` or `loss=tensor(2.5)`
    rf"({_NUMBER})(?!\w|\.\d)"
)
_WHOLE = re.compile(r"\d+(\.0)?")
_LOG_LEVEL = re.compile(r".*\b(?:DEBUG|INFO|WARNING|ERROR) ")
_COLOR = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")
# An unnamed `50/7330` in brackets or beside a progress bar. A date has neither.
_COUNTER = re.compile(r"(?:^|[\[|]) *(\d+)/ *\d+(?:\]| [\[(━-])")
_HEADING = re.compile(r"\W*(epoch|fold)\W{1,3}(\d+)", re.IGNORECASE)

# What surefoot itself prints: its summary, the first line of an incident, and the text that older versions logged.
_SUMMARY = re.compile(r"surefoot: guarded .* for (\d[\d,]*) steps?\b(?:.*?\b(\d[\d,]*) skipped)?")
_HANDLED = re.compile(r"\bStep [\d,]+ (?:skipped|applied without)")
_INCIDENTS = re.compile(r"""'surefoot/incidents': (?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")""")

_MEGATRON_SKIPS, _MEGATRON_NANS = "number of skipped iterations", "number of nan iterations"


def names_a_loss(line: str, asked: Choice) -> bool:
    """Say whether a line gives a loss by its name and value."""
    return any(is_loss(name, asked) for name, _ in _PAIR.findall(line))


def read_console(text: str, asked: Choice) -> Columns:
    """Read each line with the loss or the guard's counts. An `Epoch 3` or `Fold 2` holds for the lines below it."""
    limit_rows(text.count("\n"))
    columns = Columns(asked, "line")
    columns.is_console = True
    word = (asked.loss or "loss").strip().lower()
    headings: dict[str, str] = {}
    drawn = None
    text = _COLOR.sub("", text).replace("\b", "").replace("\N{NO-BREAK SPACE}", " ")
    is_counted = GUARD_SKIPS in text or bool(_SUMMARY.search(text))
    text = _INCIDENTS.sub("", text)
    for place, line in enumerate(text.split("\n"), 1):
        line = line.rpartition("]{")[2]  # transformers prints its values straight after another progress bar
        before, found, _ = line.lower().partition(word)
        if is_counted and (summary := _SUMMARY.search(line)):
            columns.add_record(place, {GUARD_STEPS: summary[1], GUARD_SKIPS: summary[2] or "0"})
            continue
        if is_counted and _HANDLED.search(line):  # its NaN did not reach the model, and the counts have it
            continue
        if not found and GUARD_SKIPS not in line:
            if heading := _HEADING.match(line):
                headings[heading[1].lower()] = heading[2]
            continue
        pairs = dict(reversed(_PAIR.findall(line)))  # of two values under one name, the first counts
        if _MEGATRON_NANS in pairs and _hides_nan(pairs):
            pairs["lm loss"] = "nan"
        record = headings | {_name(name): value for name, value in pairs.items()}
        if "/" in line and (counter := _COUNTER.search(line)) and not _has_step(tuple(record)):
            record["batch"] = counter[1]
            # A progress bar is drawn many times for one batch.
            previous, drawn = drawn, (counter[1], record.get("epoch"), "nan" in line, "inf" in line)
            if drawn == previous:
                continue
        columns.add_record(place, record)
        if split_of(before) == "evaluation":
            columns.add_record(place, {"split": "eval"})
    _drop_settings(columns)
    return columns


def _drop_settings(columns: Columns) -> None:
    """Forget the likes of `total_loss = 0` in a printed script or configuration: whole numbers beside no counter."""
    names = columns.counts()
    counters = [name for name in names if step_column([name]) or epoch_column([name])]
    for name in filter(is_loss_value, names):
        cells = columns.cells(name)
        if all(map(_WHOLE.fullmatch, cells.values())) and not any(cells.keys() & columns.cells(c) for c in counters):
            del columns[name]


def _hides_nan(pairs: dict[str, str]) -> bool:
    """Megatron leaves a NaN loss out of its line. So it does when fp16 overflow skipped every step, which is normal."""
    has_loss = any("loss" in name and "scale" not in name for name in pairs)
    return pairs[_MEGATRON_NANS] != "0" or (not has_loss and pairs.get(_MEGATRON_SKIPS) == "0")


@lru_cache(maxsize=4096)
def _name(words: str) -> str:
    return _LOG_LEVEL.sub("", words).lower()


@lru_cache(maxsize=256)
def _has_step(names: tuple[str, ...]) -> bool:
    return step_column(names) is not None
