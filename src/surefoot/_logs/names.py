"""Works out from their names which columns hold the step, the loss and the rest."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Literal, NamedTuple

from surefoot._errors import UsageError

_TRAINING = {"train", "training", "trainer", "metrics"}
_PLAIN_LOSS = _TRAINING | {"loss", "losses", "trainloss", "step", "batch", "epoch", "total", "lm", "value"}
_PLAIN_LOSS |= {"avg", "average", "mean", "running"}
_EVALUATION = {"val", "valid", "validation", "validate", "validating", "eval", "evaluation", "test", "testing", "dev"}
_NOT_A_VALUE = {"scale", "scaler", "best", "min", "max"}
_NOT_TRAINING_LOSS = _EVALUATION | _NOT_A_VALUE
_STEP_NAMES = (
    "globalstep",
    "step",
    "iteration",
    "iter",
    "it",
    "update",
    "steps",
    "updates",
    "batch",
    "batchidx",
)
_STEP_FILLERS = _TRAINING | {"num", "number", "no", "current", "optimizer"}
_NORM_NAMES = ("gradnorm", "gradientnorm", "grad20normtotal", "gnorm", "norm")
_NORM_FILLERS = _TRAINING | {"step", "global", "optim", "l2"}
_RATE_NAMES = ("lr", "learningrate", "lradam", "lradamw", "lrsgd")
_RUN_NAMES = ("fold", "kfold", "run", "seed", "trial", "repeat", "experiment")
# These may also name the parts of one run, as "warmup" and "decay" do.
_PART_NAMES = ("split", "phase", "mode", "stage", "set", "subset", "rank", "model", "optimizer", "task")
_LABEL_FILLERS = {"id", "uuid", "idx", "index", "name", "num", "number", "no", "cv", "local", "global"}
_KEY_NAMES = ("key", "tag", "metric", "metricname", "name", "variable")
_VALUE_NAMES = ("value", "metricvalue")
_LISTED = 30

#: The names under which the guard's callbacks log their counts.
GUARD_SKIPS, GUARD_STEPS = "surefoot/skips", "surefoot/steps"


class Choice(NamedTuple):
    """The names of the columns to read; None where there is none, or where it is yet to be found."""

    step: str | None = None
    loss: str | None = None
    grad_norm: str | None = None
    #: The column that tells runs apart.
    by: str | None = None


def is_loss(name: str, asked: Choice) -> bool:
    """Say whether a column could be the loss."""
    return _folded(name) == _folded(asked.loss) if asked.loss else "loss" in name.casefold()


def is_plain_loss(name: str) -> bool:
    """Say whether a column is the whole training loss, and not one of its terms."""
    return _PLAIN_LOSS.issuperset(_words(name))


def is_loss_value(name: str) -> bool:
    """Say whether a column holds some loss, and not the loss scale or a best loss that starts at infinity."""
    return is_loss(name, Choice()) and _NOT_A_VALUE.isdisjoint(_words(name))


def is_label(name: str) -> bool:
    """Say whether a column may tell runs apart, or training from evaluation."""
    return _stem(name, _LABEL_FILLERS) in _RUN_NAMES + _PART_NAMES


def always_names_a_run(name: str) -> bool:
    """Say whether a label starts another run even if the steps go on."""
    return _stem(name, _LABEL_FILLERS) in _RUN_NAMES


@lru_cache(maxsize=1024)
def split_of(text: str) -> Literal["training", "evaluation"] | None:
    """Return the split that a label, or the start of a line, names."""
    words = re.findall(r"[a-z]+", text.lower())
    if "train" in words or "training" in words:
        return "training"
    return None if _EVALUATION.isdisjoint(words) else "evaluation"


def is_wanted(name: str, asked: Choice) -> bool:
    """Say whether a column could be chosen, so that a reader need not keep the others."""
    return (
        is_loss(name, asked)
        or _folded(name) in {_folded(option) for option in asked if option}
        or is_label(name)
        or any((step_column([name]), epoch_column([name]), learning_rate_column([name]), *key_and_value([name])))
        or _stem(name, _NORM_FILLERS) in _NORM_NAMES
        or any(guard_column([name], count) for count in (GUARD_SKIPS, GUARD_STEPS))
    )


def choose(names: Iterable[str], counts: Mapping[str, int], asked: Choice) -> Choice:
    """Pick among all `names`, given how many values each wanted column holds."""
    names = list(names)
    step, loss, grad_norm, by = (option and _find(option, names) for option in asked)
    loss = loss or _training_loss(names, counts)
    # Of several counters, some may be filled in evaluation rows only.
    filled = {name: min(count, counts.get(loss, 0)) for name, count in counts.items() if step_column([name])}
    fullest = [name for name, count in filled.items() if count == max(filled.values())]
    return Choice(step or step_column(fullest), loss, grad_norm or _first(counts, _NORM_NAMES, _NORM_FILLERS), by)


def step_column(names: Iterable[str]) -> str | None:
    return _first(names, _STEP_NAMES, _STEP_FILLERS)


def epoch_column(names: Iterable[str]) -> str | None:
    return _first(names, ("epoch", "epochs"), _STEP_FILLERS)


def learning_rate_column(names: Iterable[str]) -> str | None:
    return _first(names, _RATE_NAMES, _TRAINING | {"optim", "optimizer"})


def guard_column(names: Iterable[str], count: str) -> str | None:
    """Return the column of one of the guard's counts. Loggers add prefixes, and some replace the slash."""
    return next((name for name in names if _words(name)[-2:] == _words(count)), None)


def key_and_value(names: Iterable[str]) -> tuple[str | None, str | None]:
    """Return the two columns of a table that has one row for each metric and step."""
    return _first(names, _KEY_NAMES, set()), _first(names, _VALUE_NAMES, set())


def _training_loss(names: list[str], counts: Mapping[str, int]) -> str:
    losses = [name for name in counts if is_loss(name, Choice())]
    if plain := [name for name in losses if is_plain_loss(name)]:
        # Frameworks log an epoch's or a run's mean beside each step's loss. The fullest column is the step's.
        return max(plain, key=lambda name: (counts[name], -len(name)))
    training = [name for name in losses if _NOT_TRAINING_LOSS.isdisjoint(_words(name))]
    candidates = training or [name for name in losses if is_loss_value(name)]
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        raise UsageError(f"several columns could be the loss: {_listed(losses)}. Choose one with --loss.")
    if "Wall time" in names and "Value" in counts:  # one curve, downloaded from TensorBoard
        return "Value"
    if empty := [name for name in names if is_loss(name, Choice()) and name not in counts]:
        raise UsageError(f"there are no values under {_listed(empty)}.")
    raise UsageError(f"no column is named like a loss. Choose one with --loss: {_listed(names)}.")


def _find(option: str, names: list[str]) -> str:
    if option in names:
        return option
    for name in names:
        if _folded(name) == _folded(option):
            return name
    raise UsageError(f"there is no column {option!r}. The columns are {_listed(names)}.")


def _first(names: Iterable[str], stems: tuple[str, ...], fillers: set[str]) -> str | None:
    found = {_stem(name, fillers): name for name in names}
    return next((found[stem] for stem in stems if stem in found), None)


def _folded(name: str) -> str:
    return name.strip().casefold()


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def _stem(name: str, fillers: set[str]) -> str:
    return "".join(word for word in _words(name) if word not in fillers)


def _listed(names: list[str]) -> str:
    shown = ", ".join(repr(name[:80]) for name in names[:_LISTED])
    return shown if len(names) <= _LISTED else f"{shown} and {len(names) - _LISTED:,} more"
