"""Keeps users' text from acting on a terminal."""


def printable(text: str) -> str:
    """Return the text with control characters, other than line breaks and tabs, written as escapes."""
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)
