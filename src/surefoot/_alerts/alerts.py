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
        self._has_failed, self._losses = False, 0
        log.listener = ref(self)

    def recorded(self, incident: Incident, times: int, *, is_speaker: bool) -> None:
        if incident.action == "stop" or (self._log.is_lost and not self._losses):
            self._tell_of_loss(_lines(incident, 1), is_speaker)
        elif incident.action != "record" and _is_told(times):
            self._tell(_title(incident), _lines(incident, times), is_speaker)
        if is_speaker and self._on_incident:
            try:
                with own_calls:
                    self._on_incident(incident)
            except failures():
                if not self._has_failed:
                    logger.warning("on_incident has raised, and training goes on. This is said once.", exc_info=True)
                self._has_failed = True

    def run_lost(self) -> None:
        """Only the first loss has an incident."""
        if self._losses:
            self._tell_of_loss(["It had recovered, and is past the limits on skips again."], self._is_first_rank)

    def run_ended(self) -> None:
        if not self._losses and judge(self._log) == ("lost", NO_UPDATE):
            self._tell_of_loss([NO_UPDATE], self._is_first_rank)

    def _tell_of_loss(self, lines: list[str], is_speaker: bool) -> None:
        """A loop may catch each stop and go on."""
        self._losses += 1
        if self._log.checkpoint:
            lines.append(f"Last good checkpoint: {self._log.checkpoint.path}")
        if self._losses == 2 or _is_told(self._losses):
            self._tell(_LOST, lines, is_speaker)

    def _tell(self, title: str, lines: list[str], is_speaker: bool) -> None:
        alert = alert_of(self._log.name, title, [*lines, f"So far: {self._log.totals}."])
        if is_speaker:
            outbox.send(self._urls, alert)
        if is_speaker or self._is_first_rank:  # in most scripts only the first rank has a W&B run
            outbox.send_to_wandb(alert)


def _is_told(times: int) -> bool:
    return str(times).rstrip("0") == "1"


def alert_of(name: str, title: str, lines: list[str]) -> Alert:
    lines = [*lines, f"Run: {name} in {script_name() or 'Python'} on {socket.gethostname()}"]
    return Alert(f"surefoot: {title}", printable("\n".join(lines)), title == _LOST)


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
