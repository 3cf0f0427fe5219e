"""Divides a model into a few parts, so that an experiment on each can tell which of them is at fault."""

from collections.abc import Sequence


def by_module(names: Sequence[str], most: int) -> list[list[int]]:
    """Split dotted names at the first level at which they differ, and return the positions of each part's names."""
    paths = [tuple(name.split(".")) for name in names]
    depth = next((d for d in range(1, max(map(len, paths)) + 1) if len({path[:d] for path in paths}) > 1), 0)
    keys = list(dict.fromkeys(path[:depth] for path in paths))
    parts: list[list[int]] = [[] for _ in keys[:most]]
    for position, path in enumerate(paths):
        parts[keys.index(path[:depth]) * len(parts) // len(keys)].append(position)
    return parts
