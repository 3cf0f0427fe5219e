"""What a message says below its headline. Text and HTML are both rendered from this one record."""

from typing import NamedTuple

from surefoot._records.hint import Hint
from surefoot._records.root_cause import RootCause


class Explanation(NamedTuple):
    """What was seen, then at most one cause and one fix."""

    seen: tuple[str, ...]
    root_cause: RootCause | None
    hint: Hint

    @property
    def lines(self) -> list[str]:
        """A root cause has been found with the hint in view, so its fix replaces the hint's."""
        cause, hint = self.root_cause, self.hint
        explanation = "" if cause and hint.explanation in cause.evidence else hint.explanation
        advice = str(cause).splitlines() if cause else [hint.fix and f"Fix: {as_sentence(hint.fix)}"]
        return list(filter(None, [*self.seen, explanation, *advice]))


def as_sentence(clause: str) -> str:
    return clause[:1].upper() + clause[1:]
