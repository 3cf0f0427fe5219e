"""Warnings about a run whose steps all pass their checks. Any rank may find one, and all ranks report it once."""

from typing import NamedTuple

from surefoot._distributed.ranks import Ranks
from surefoot._records import RootCause
from surefoot._step import Finding


class SilentFailure(NamedTuple):
    """`harm` is a clause that says what is happening."""

    harm: str
    cause: RootCause


def cleared(suspicion: str, replays: int, onset: int | None = None) -> Finding:
    """Return the record of a suspicion that replays have cleared."""
    harm = f"{suspicion}, but nothing is wrong (replays: {replays})"
    return Finding(kind="spike", harm=harm, harmful=False, onset=onset)


class RunWarnings:
    """Holds this rank's warnings until a step's collective has told the other ranks that there are some."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._reported: set[str] = set()
        self.pending: list[Finding] = []
        self.any_rank_has_some = False

    def add(self, failure: SilentFailure | None) -> bool:
        """Return whether there is a failure, and it is new."""
        if not failure or failure.harm in self._reported:
            return False
        self.pending.append(Finding(kind="warning", harm=failure.harm, root_cause=failure.cause))
        return True

    def add_cleared(self, suspicion: str, replays: int) -> None:
        """Have it recorded that the user's code ran again, although there is nothing to tell."""
        self.pending.append(cleared(suspicion, replays))

    def take(self) -> list[Finding]:
        """Return the new warnings of all ranks, with a collective only if there are any."""
        if not (self.any_rank_has_some or (self.pending and self._ranks.size == 1)):
            return []
        pending, self.pending, self.any_rank_has_some = self.pending, [], False
        found = [finding for own in self._ranks.gather(pending).values() for finding in own]
        new = {finding.harm: finding for finding in reversed(found) if finding.harm not in self._reported}
        self._reported.update(harm for harm, finding in new.items() if finding.kind == "warning")
        return list(reversed(new.values()))
