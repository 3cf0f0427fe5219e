"""Judges a whole run by its incidents and counts."""

from typing import TYPE_CHECKING

from surefoot._incidents.incident import Incident
from surefoot._records.run import Outcome

if TYPE_CHECKING:
    from surefoot._incidents.log import IncidentLog

NO_UPDATE = "No update was made."
_SKIPS_AT_THE_END = 10


def judge(log: "IncidentLog") -> tuple[Outcome, str | None]:
    """Return the outcome, and the sentences that it rests on.

    A run has "recovered" if the guard has dealt with all that went wrong, and is "warned" if something is left for
    the user to look at.
    """
    incidents = [incident for incident in tuple(log.incidents) if incident.action != "record"]
    counts, stops = log.counts, [incident for incident in incidents if incident.action == "stop"]
    if stops and stops[-1].step + 1 >= counts["steps"]:
        return "lost", stops[-1].message
    if log.is_lost:
        return "lost", next((incident.message for incident in reversed(incidents) if incident.kind == "fault"), None)
    if log.has_ended and log.has_updated is False and not log.updates:
        return "lost", NO_UPDATE
    if log.ended_by and log.ended_by[1] + 1 >= counts["steps"]:  # or else the script has caught it
        return "warned", f"It ended with {log.ended_by[0]}."
    if log.unguarded:
        return "warned", log.unguarded
    if warnings := _standing_warnings(incidents):
        return "warned", max(warnings, key=lambda warning: (warning.kind == "divergence", warning.step)).message
    skipped = {incident.step for incident in incidents if incident.action == "skip"}
    if skipped.issuperset(range(counts["steps"] - _SKIPS_AT_THE_END, counts["steps"])):
        return "warned", f"Its last {_SKIPS_AT_THE_END} steps or more were skipped."
    if log.has_ended and 2 * counts["skips"] > counts["steps"]:
        return "warned", "Most of its steps were skipped."
    return "recovered" if incidents else "healthy", None


def _standing_warnings(incidents: list[Incident]) -> list[Incident]:
    """Leave out the loss spikes and divergences that a rollback has undone."""
    warnings: list[Incident] = []
    for incident in incidents:
        if incident.action == "warn":
            warnings.append(incident)
        elif (restored := incident.restored_step) is not None:
            warnings = [each for each in warnings if each.kind == "warning" or each.step < restored]
    return warnings
