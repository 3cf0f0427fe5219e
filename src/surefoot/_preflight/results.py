"""Makes one table of the processes' reports, with each cause ahead of its symptoms, and prints it."""

import shlex
import textwrap
from dataclasses import dataclass, replace
from typing import Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from surefoot._incidents import Incident, to_json
from surefoot._preflight.report import Report
from surefoot._records import Status, Verdict, Verdicts
from surefoot._records.root_cause import OF_THE_WHOLE_RUN
from surefoot._records.text import counted, printable, short_path
from surefoot._records.verdicts import CAUSE_TITLES, FINITE

SCRIPT = "script runs"
# A mistake of an earlier kind can cause what a later kind describes. Those that are not listed come between.
_CAUSES = (
    *("not_loaded", "optimizer_settings", "wrong_targets", "wrong_loss", "wrong_gradient", "leakage"),
    *("unsafe_op", "bad_data"),
)
_SYMPTOMS = ("learning_rate", "growth", "not_updated", "no_gradient", "ignores_input", "eval_mismatch", None)
_STYLES = {Status.PASSED: "green", Status.FAILED: "bold red", Status.NOTE: "yellow", Status.COULD_NOT_RUN: "yellow"}


@dataclass(frozen=True)
class Results:
    report: Report
    verdicts: Verdicts
    #: What has failed, with its row of the table.
    failures: list[tuple[str, Incident]]

    @classmethod
    def of(cls, report: Report, *, ignore: list[str], exit_status: int) -> "Results":
        verdicts = Verdicts()
        failures: dict[tuple[str, str], tuple[str, Incident]] = {}
        verdicts.add(SCRIPT, _judge_script(report, exit_status))
        for title in report.titles:
            absent = Verdict(Status.DID_NOT_APPLY, "It had no occasion to judge.")
            verdict = report.verdicts.get(title, absent)
            is_bare = verdict.status is Status.DID_NOT_APPLY and not verdict.text
            verdicts.add(title, replace(verdict, text="The run does not have what it checks.") if is_bare else verdict)
        if report.updates:
            verdicts.add(FINITE, Verdict(Status.PASSED, f"No NaN or infinity in {counted(report.updates, 'update')}."))
        for title, incident in sorted(report.incidents, key=lambda pair: _rank(pair[1])):
            kind = incident.root_cause and incident.root_cause.kind
            if kind in ignore or (incident.kind == "spike" and not kind):
                verdicts.add(title, Verdict(Status.NOTE, "Ignored: " * bool(kind) + incident.message))
            else:  # several ranks, or a live check and an experiment, may have found the same
                verdicts.add(title, Verdict(Status.FAILED, incident.message.removeprefix("Preflight: ")))
                failures.setdefault((title, kind or incident.message), (title, incident))
                if kind in CAUSE_TITLES:
                    verdicts.add(CAUSE_TITLES[kind], Verdict(Status.FAILED, f'It is the cause under "{title}".'))
        return cls(report, verdicts, list(failures.values()))

    @property
    def exit_code(self) -> int:
        if self.failures:
            return 1
        return 0 if self.verdicts[SCRIPT].status is Status.PASSED and self.report.has_experimented else 2

    def as_json(self) -> dict[str, Any]:
        findings = [{"check": title, **to_json(incident)} for title, incident in self.failures]
        return {
            "exit_code": self.exit_code,
            "updates": self.report.updates,
            "seconds": round(self.report.seconds, 1),
            "checks": [
                {"check": title, "status": str(each.status), "detail": each.text}
                for title, each in self.verdicts.items()
            ],
            "incidents": [{k: v for k, v in each.items() if k not in ("history", "layers")} for each in findings],
        }

    def print(self, console: Console) -> None:
        table = Table(Column("Check", no_wrap=True), Column("Result", no_wrap=True), "What was seen", box=None)
        for title, verdict in self.verdicts.items():
            status, text = Text(str(verdict.status), style=_STYLES.get(verdict.status, "dim")), printable(verdict.text)
            table.add_row(title, status, Text(_capitalized(text)))
        console.print()
        console.print(table)
        for title, incident in self.failures:
            console.out(f"\nFailed: {title}", style="bold red", highlight=False)
            console.out(textwrap.indent(_capitalized(str(incident).removeprefix("Preflight: ")), "  "), highlight=False)
        console.out(f"\n{self._conclusion()}", highlight=False)

    def _conclusion(self) -> str:
        statuses = [verdict.status for verdict in self.verdicts.values()]
        counts = ", ".join(
            counted(number, "note") if status is Status.NOTE else f"{number} {status}"
            for status in reversed(Status)
            if (number := statuses.count(status))
        )
        if self.exit_code == 2:
            return f"Preflight could not check this script: {counts}."
        if self.exit_code == 0:
            return (
                f"Preflight: {counts}. It saw only {counted(self.report.updates, 'update')}, and looks only for the "
                "mistakes in this table. To guard the whole job, start it with `surefoot run`."
            )
        folders = [incident.directory.parent for _, incident in self.failures if incident.directory]
        details = "".join(f" For the details, run: surefoot show {shlex.quote(short_path(f))}" for f in folders[:1])
        return f"Preflight: {counts}.{details}"


def _rank(incident: Incident) -> tuple[int, bool]:
    """A spike may come of any mistake, unless its cause lies in the whole run.

    Of one kind, a warning comes first, since it covers more than one step.
    """
    cause = incident.root_cause
    is_telling = cause and (incident.kind != "spike" or cause.kind in OF_THE_WHOLE_RUN)
    kind = cause.kind if cause and is_telling else None
    if kind in _CAUSES:
        return _CAUSES.index(kind) - len(_CAUSES), incident.kind != "warning"
    return _SYMPTOMS.index(kind) + 1 if kind in _SYMPTOMS else 0, incident.kind != "warning"


def _judge_script(report: Report, exit_status: int) -> Verdict:
    ran = f"{counted(report.updates, 'step')} in {report.seconds:.1f} seconds"
    if report.error or exit_status:
        ending = f"was killed by signal {-exit_status}" if exit_status < 0 else f"exited with {exit_status}"
        return Verdict(Status.COULD_NOT_RUN, f"After {ran}, it {f'raised {report.error}' if report.error else ending}")
    if not report.passes:
        nothing = "No backward pass reached the parameters of a torch.optim optimizer."
        return Verdict(Status.COULD_NOT_RUN, " ".join(report.unguarded) or nothing)
    return Verdict(Status.PASSED, " ".join([f"{ran}.", *report.unguarded]))


def _capitalized(text: str) -> str:
    return text[:1].upper() + text[1:]
