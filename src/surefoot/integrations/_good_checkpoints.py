"""Tells the run's log which good checkpoint is the latest, as a trainer saves, renames and deletes them."""

import os

from surefoot._incidents.log import IncidentLog
from surefoot._records import Checkpoint


class GoodCheckpoints:
    """Paths are absolute, or URLs. When the latest is gone, the one before it takes its place."""

    def __init__(self, log: IncidentLog) -> None:
        self._log = log
        self._known: list[Checkpoint] = []

    def saved(self, path: str, *, is_good: bool) -> None:
        if not is_good:
            return self.removed(path)
        self._log.note_checkpoint(path, is_good=True)
        self._known = [*(each for each in self._known if each.path != path), *filter(None, [self._log.checkpoint])]
        return None

    def renamed(self, path: str, new_path: str) -> None:
        others = (each for each in self._known if each.path != new_path)
        self._known = [Checkpoint(new_path, each.step) if each.path == path else each for each in others]
        self.removed(path)

    def removed(self, path: str) -> None:
        self._known = [each for each in self._known if each.path != path]
        self._log.checkpoint = self._known[-1] if self._known else None
        self._log.note_checkpoint(path, is_good=False)

    def forget_missing(self) -> None:
        """For a trainer that deletes its checkpoints with no hook."""
        while self._known and not os.path.exists(self._known[-1].path):
            self.removed(self._known[-1].path)
