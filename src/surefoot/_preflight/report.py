"""What one process has found, as a file for the supervisor."""

import json
import os
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from surefoot._incidents import Incident, from_json, repeat_key, to_json
from surefoot._records import Status, Verdict, Verdicts
from surefoot._records.verdicts import DIVERGENCE, FINITE

if TYPE_CHECKING:
    from surefoot._incidents.log import IncidentLog
    from surefoot._step import Finding


@dataclass
class Report:
    #: The rows of the table, in order.
    titles: list[str] = field(default_factory=list)
    verdicts: Verdicts = field(default_factory=Verdicts)
    #: Each incident with its row.
    incidents: list[tuple[str, Incident]] = field(default_factory=list)
    #: Skipped ones too.
    updates: int = 0
    passes: int = 0
    seconds: float = 0.0
    #: The error that ended the script, and the runs that have no guard.
    error: str | None = None
    unguarded: list[str] = field(default_factory=list)
    #: Whether any experiment has come to a verdict.
    has_experimented: bool = False
    _guards: list[tuple["IncidentLog", Verdicts]] = field(default_factory=list)

    @classmethod
    def blank(cls) -> "Report":
        from surefoot._checks.preflight.table import EXPERIMENTS  # these import torch
        from surefoot._checks.table import CHECKS

        titles = (check.title for check in (*CHECKS, *EXPERIMENTS) if check.title)
        return cls([*dict.fromkeys([FINITE, DIVERGENCE, *titles])])

    def follow(self, log: "IncidentLog", verdicts: Verdicts) -> None:
        self._guards.append((log, verdicts))

    def add(self, title: str, result: "Finding | Verdict", *, step: int) -> None:
        if isinstance(result, Verdict):
            self.has_experimented |= result.status > Status.COULD_NOT_RUN
            return self.verdicts.add(title, result)
        self.has_experimented = True
        found: dict[str, Any] = {"diagnosis": result.diagnosis, "root_cause": result.root_cause}
        incident = Incident(step=step, kind="warning", action="warn", message=f"Preflight: {result.harm}.", **found)
        return self.incidents.append((title, incident))

    def write(self, folder: Path) -> None:
        """Replace this process's file, with the live guards' results as they are now."""
        verdicts, incidents = [*self.verdicts.items()], []
        for log, live in self._guards:
            verdicts += [(title, verdict) for title, verdict in live.items() if verdict.status is not Status.FAILED]
            incidents += [(_title_of(incident, live), incident) for incident in _without_repeats(log)]
        data = {
            "verdicts": [(title, verdict.status, verdict.text) for title, verdict in verdicts],
            "incidents": [(title, to_json(incident)) for title, incident in incidents + self.incidents],
        }
        plain = {name: value for name, value in vars(self).items() if name not in (*data, "_guards")}
        unguarded = self.unguarded + [log.unguarded for log, _ in self._guards if log.unguarded]
        draft = folder / f"{os.getpid()}.draft"
        draft.write_text(json.dumps(data | plain | {"unguarded": unguarded}))
        draft.replace(draft.with_suffix(".json"))

    @classmethod
    def read(cls, folder: Path) -> "Report":
        """Return the reports of all processes as one."""
        merged = cls()
        for path in sorted(folder.glob("*.json")):
            data = json.loads(path.read_text())
            for title, status, text in data["verdicts"]:
                merged.verdicts.add(title, Verdict(Status(status), text))
            merged.incidents += [(title, from_json(incident)) for title, incident in data["incidents"]]
            merged.unguarded += [reason for reason in data["unguarded"] if reason not in merged.unguarded]
            for name in ("updates", "passes", "seconds", "has_experimented"):
                setattr(merged, name, max(getattr(merged, name), data[name]))
            merged.titles, merged.error = data["titles"], merged.error or data["error"]
        merged.error = merged.error or next((path.read_text() for path in folder.glob("*.error")), None)
        return merged


def _without_repeats(log: "IncidentLog") -> list[Incident]:
    """Return the first incident of each fault, and say how often it came."""
    groups: dict[Hashable, list[Incident]] = {}
    for incident in log.incidents:
        if incident.action != "record" and incident.message != log.unguarded:
            groups.setdefault(repeat_key(incident) or incident.message, []).append(incident)
    firsts = []
    for first, *repeats in groups.values():
        again = f" It happened in {len(repeats) + 1:,} steps." * bool(repeats)
        cause = next(filter(None, (each.root_cause for each in (first, *repeats))), None)
        firsts.append(replace(first, message=first.message + again, root_cause=cause))
    return firsts


def _title_of(incident: Incident, verdicts: Verdicts) -> str:
    failed = (
        title for title, each in verdicts.items() if each.status is Status.FAILED and each.text in incident.message
    )
    is_about_a_value = incident.kind == "fault" or (
        incident.kind == "warning"
        and (not incident.root_cause or bool(incident.diagnosis and incident.diagnosis.reproduced))
    )
    return next(failed, FINITE if is_about_a_value else DIVERGENCE)
