"""Decides which of a run's incidents are worth an alert, and what the alert says."""

import logging
import socket
from weakref import ref

from surefoot._alerts import outbox
from surefoot._alerts.outbox import Alert
from surefoot._failures import failures
from surefoot._incidents import Incident
from surefoot._incidents.live_record import script_name
from surefoot._incidents.log import IncidentLog
from surefoot._incidents.outcome import NO_UPDATE, judge
from surefoot._options import Options
from surefoot._patching import own_calls
from surefoot._records import Diagnosis
from surefoot._records.text import numbered, printable, short_path

logger = logging.getLogger("surefoot")

_TITLES = {"drop": "bad samples dropped", "skip": "step skipped", "rollback": "rolled back"}
_LOST = "the run is lost"


class Alerts:
    """Calls `on_incident` with every incident, and sends the first of each kind, its 10th, its 100th and so on."""

    def __init__(self, options: Options, log: IncidentLog, *, is_first_rank: bool) -> None:
        self._on_incident, self._log, self._is_first_rank = options.on_incident, log, is_first_rank
        self._urls = outbox.checked_urls(options.notify)
        self._has_failed = self._told_of_loss = False
        log.listener = ref(self)

    def recorded(self, incident: Incident, times: int, *, is_speaker: bool) -> None:
        is_lost = incident.action == "stop" or (self._log.is_lost and not self._told_of_loss)
        self._told_of_loss |= is_lost
        if is_lost or (incident.action != "record" and str(times).rstrip("0") == "1"):
            title = _LOST if is_lost else _title(incident)
            alert = self._alert(title, _lines(incident, times), is_lost=is_lost)
            if is_speaker:
                outbox.send(self._urls, alert)
            if is_speaker or self._is_first_rank:  # in most scripts only the first rank has a W&B run
                outbox.send_to_wandb(alert)
        if is_speaker and self._on_incident:
            try:
                with own_calls:
                    self._on_incident(incident)
            except failures():
                if not self._has_failed:
                    logger.warning("on_incident has raised, and training goes on. This is said once.", exc_info=True)
                self._has_failed = True

    def run_ended(self) -> None:
        if self._is_first_rank and not self._told_of_loss and judge(self._log) == ("lost", NO_UPDATE):
            self._told_of_loss, alert = True, self._alert(_LOST, [NO_UPDATE], is_lost=True)
            outbox.send(self._urls, alert)
            outbox.send_to_wandb(alert)

    def _alert(self, title: str, lines: list[str], *, is_lost: bool) -> Alert:
        log = self._log
        lines = [*lines, f"So far: {log.totals}."]
        if is_lost and log.checkpoint:
            lines.append(f"Last good checkpoint: {log.checkpoint.path}")
        return alert_of(log.name, title, lines, is_lost=is_lost)


def alert_of(name: str, title: str, lines: list[str], *, is_lost: bool = False) -> Alert:
    lines = [*lines, f"Run: {name} in {script_name() or 'Python'} on {socket.gethostname()}"]
    return Alert(f"surefoot: {title}", printable("\n".join(lines)), is_lost)


def _title(incident: Incident) -> str:
    title = _TITLES.get(incident.action, "loss spike" if incident.kind == "spike" else incident.kind)
    return f"{title} ({incident.root_cause.kind.replace('_', ' ')})" if incident.root_cause else title


def _lines(incident: Incident, times: int) -> list[str]:
    """The evidence and the hint may quote the data, so only the message and places are told."""
    found, lines = incident.diagnosis or Diagnosis(), [incident.message]
    if times > 1:
        lines.append(f"The same {incident.kind} has now happened {times:,} times.")
    if found.filename:
        lines.append(f"Line: {short_path(found.filename)}:{found.lineno}")
    if found.dataset_indices:
        lines.append(f"Data: {numbered('dataset row', found.dataset_indices)}")
    if incident.directory:
        lines.append(f"Details: surefoot show {incident.directory}")
    return lines
