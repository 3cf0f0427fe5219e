"""A diagnosis's hint, with the parts that its text was made from."""

from typing import Literal

#: What a trace has shown, where a root cause depends on it.
Mechanism = Literal[
    "no_labels",  # a loss was averaged over no labels
    "nonfinite_constant",  # a Python number was already NaN or infinite
    "carried_state",  # the result of an earlier step was not finite
    "bad_weights",  # a parameter or a buffer was not finite
    "zeros_in_batch",  # the logarithm was taken of zeros that the batch holds
    "zero_probability",  # or of a probability that has been rounded to zero
]


class Hint(str):
    """A line that says what was seen, and a line with the explanation and the fix, if known.

    Only the text is stored with an incident. The parts are for the search for a root cause, which comes before that.
    """

    seen: str
    explanation: str
    fix: str
    mechanism: Mechanism | None

    def __new__(cls, seen: str, explanation: str = "", fix: str = "", mechanism: Mechanism | None = None) -> "Hint":
        advice = " ".join(filter(None, [explanation, fix and f"Fix: {fix}"]))
        hint = super().__new__(cls, f"{seen}\n{advice}" if advice else seen)
        hint.seen, hint.explanation, hint.fix, hint.mechanism = seen, explanation, fix, mechanism
        return hint

    @classmethod
    def of(cls, text: str | None) -> "Hint":
        """Return a hint as it is, and the parts of one that was stored as text."""
        if isinstance(text, cls):
            return text
        seen, _, advice = (text or "").partition("\n")
        explanation, _, fix = advice.partition("Fix: ")
        fix, _, remarks = fix.partition("\n")
        return cls(seen, f"{explanation.strip()} {remarks}".strip(), fix)

    def with_explanation(self, explanation: str) -> "Hint":
        """Return what was seen with another explanation, to which the fix does not apply."""
        return Hint(self.seen, explanation, mechanism=self.mechanism)
