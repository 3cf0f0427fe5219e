"""The guard's options, checked once. `Guard` documents them."""

import math
import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from surefoot._records.root_cause import RootCauseKind

OnFault = Literal["stop", "skip", "rollback"]
OnDivergence = Literal["warn", "stop", "rollback", "ignore"]
OnSpike = Literal["warn", "skip"]
Folder = str | os.PathLike[str]
Urls = str | Sequence[str]

#: `max_skip_share` is a share of this many latest steps.
RECENT_STEPS = 100

_LEAST = {
    "max_incidents": 1,
    "max_incident_bytes": 1,
    "replays": 0,
    "max_consecutive_skips": 0,
    "max_rollbacks": 1,
    "rewarm_steps": 0,
    "snapshot_every": 1,
    "max_snapshot_bytes": 1,
}


@dataclass(frozen=True, kw_only=True)
class Options:
    on_fault: OnFault = "stop"
    on_divergence: OnDivergence = "warn"
    on_spike: OnSpike = "warn"
    drop_samples: bool = False
    ignore: Collection[RootCauseKind] = ()
    on_incident: Callable[[Any], object] | None = None
    notify: Urls | None = field(default=None, repr=False)
    record: bool = True
    directory: Folder | None = "incidents"
    save_batch: bool = True
    max_incidents: int = 50
    max_incident_bytes: int = 2 * 2**30
    replays: int = 5
    max_consecutive_skips: int = 10
    max_skip_share: float = 0.25
    min_scale: float = 1.0
    max_rollbacks: int = 5
    rewarm_steps: int = 50
    snapshot_every: int = 100
    snapshot_directory: Folder | None = None
    max_snapshot_bytes: int = 16 * 2**30

    def __post_init__(self) -> None:
        for name, kind in (("on_fault", OnFault), ("on_divergence", OnDivergence), ("on_spike", OnSpike)):
            choices = get_args(kind)
            self._require(name, getattr(self, name) in choices, f"one of {', '.join(map(repr, choices))}")
        for name, least in _LEAST.items():
            value = getattr(self, name)
            self._require(name, type(value) is int and value >= least, f"a whole number, at least {least}")
        share, scale = self.max_skip_share, self.min_scale
        self._require("max_skip_share", isinstance(share, (int, float)) and 0 <= share <= 1, "from 0 to 1")
        self._require("min_scale", isinstance(scale, (int, float)) and 0 < scale < math.inf, "above 0")
        for name in ("drop_samples", "record", "save_batch"):
            self._require(name, isinstance(getattr(self, name), bool), "True or False")
        for name in ("directory", "snapshot_directory"):
            self._require(name, isinstance(getattr(self, name), (str, os.PathLike, type(None))), "a path or None")
        kinds = get_args(RootCauseKind)
        are_kinds = isinstance(self.ignore, (list, tuple, set, frozenset)) and all(k in kinds for k in self.ignore)
        self._require("ignore", are_kinds, f"a list of kinds, out of {', '.join(map(repr, kinds))}")
        self._require("on_incident", self.on_incident is None or callable(self.on_incident), "a function or None")
        urls = self.notify if isinstance(self.notify, (list, tuple)) else ["" if self.notify is None else self.notify]
        if not all(isinstance(url, str) for url in urls):  # its value is a secret
            raise ValueError("notify must be an Apprise URL, a list of them, or None")
        if self.drop_samples:
            self._require("on_fault", self.on_fault != "stop", '"skip" or "rollback" with drop_samples=True')
        if not self.rolls_back:
            self._require("snapshot_directory", self.snapshot_directory is None, 'None unless a policy is "rollback"')

    def _require(self, name: str, met: bool, wanted: str) -> None:
        if not met:
            raise ValueError(f"{name} must be {wanted}, not {getattr(self, name)!r}")

    @property
    def default_limits(self) -> bool:
        defaults = Options.max_consecutive_skips, Options.max_skip_share
        return (self.max_consecutive_skips, self.max_skip_share) == defaults

    @property
    def rolls_back(self) -> bool:
        return "rollback" in (self.on_fault, self.on_divergence)
