"""A run that is past its limits on skips, in a script that may have other runs to come."""

import time
from collections.abc import Callable

from surefoot._distributed.ranks import Ranks
from surefoot._incidents.log import IncidentLog

#: After so long without an update, a lost run is stopped if it seems to be the script's only one.
PATIENCE_MINUTES = 30
_UPDATES_TO_RECOVER = 10


class LostRun:
    """Follows whether the run is lost. All ranks call each method together."""

    def __init__(self, log: IncidentLog, ranks: Ranks, is_only_run: Callable[[], bool]) -> None:
        self._log, self._ranks, self._is_only_run = log, ranks, is_only_run
        self.was_reported = False
        self._updated_at, self._updates_in_a_row = time.monotonic(), 0

    def note_update(self, *, is_past_limits: bool) -> None:
        self._updated_at = time.monotonic()
        self._updates_in_a_row += 1
        if self._log.is_lost and (not is_past_limits or self._updates_in_a_row >= _UPDATES_TO_RECOVER):
            self._log.note_lost(False)

    def note_fault(self, *, is_lost: bool) -> None:
        self._updates_in_a_row = 0
        if is_lost:
            self.was_reported = True
            self._log.note_lost(True)

    def is_overdue(self) -> bool:
        is_overdue = time.monotonic() - self._updated_at >= 60 * PATIENCE_MINUTES and self._is_only_run()
        return any(self._ranks.gather(is_overdue).values())
