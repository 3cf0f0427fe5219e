"""Paths as they are shown to a reader."""

import os
from pathlib import Path


def short_path(path: str | Path) -> str:
    """Return a library's file from its package on, and one below the working folder from there."""
    text = str(path).rpartition(f"site-packages{os.sep}")[2]
    return str(Path(text).relative_to(Path.cwd())) if Path(text).is_relative_to(Path.cwd()) else text
