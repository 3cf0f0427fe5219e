"""Has a record kept of every run of a process, also of a healthy one and of one that could not be guarded."""

from collections.abc import Collection
from typing import Any

from surefoot._alerts import outbox
from surefoot._alerts.alerts import alert_of
from surefoot._incidents.live_record import LiveRecord
from surefoot._incidents.log import IncidentLog
from surefoot._options import Options
from surefoot._records import RunRecord, Totals

# A script may build an optimizer for each image, or for each client in each round.
_MAX_OWN_RECORDS = 100


class RunRecords:
    """Past the first runs, those without an incident share one record."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._options = options
        self._count, self._has_ended = 0, False
        self._later: list[IncidentLog] = []
        self._shared = self._new_record(self._describe_later)
        self._refusals: dict[str, LiveRecord] = {}

    def add(self, log: IncidentLog, still_refused: Collection[str]) -> None:
        for name in self._refusals.keys() - still_refused:
            self._refusals.pop(name).delete()
        self._count += 1
        if self._count <= _MAX_OWN_RECORDS:
            log.keeps_record = True
        else:
            self._later.append(log)
            if len(self._later) == 1:
                self._shared.write()

    def refuse(self, name: str, reason: str) -> None:
        text = f"It is not guarded: {reason}"
        record: LiveRecord = self._new_record(lambda: record.record(name, "warned", reason=text, has_ended=True))
        self._refusals[name] = record
        record.write()
        alert = alert_of(name, "the run is not guarded", [text])
        outbox.send(outbox.checked_urls(self._options.get("notify")), alert)
        outbox.send_to_wandb(alert)

    def close(self) -> None:
        self._has_ended = True
        self._shared.write()

    def _new_record(self, describe: Any) -> LiveRecord:
        return LiveRecord(self._options.get("directory", Options.directory), describe)

    def _describe_later(self) -> RunRecord | None:
        if not self._later:
            return None
        logs = [log for log in tuple(self._later) if not log.keeps_record]
        totals = Totals.of_all([log.totals for log in logs])._asdict()
        return self._shared.record(self._later[0].name, "healthy", has_ended=self._has_ended, runs=len(logs), **totals)
