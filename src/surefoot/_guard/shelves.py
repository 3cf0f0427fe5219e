"""Where snapshots are kept: in CPU memory, or on disk."""

import logging
import os
import re
import shutil
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from surefoot._guard.copies import copy_tree
from surefoot._guard.options import Folder
from surefoot._guard.run import Run
from surefoot._guard.snapshot import State
from surefoot._tensors import shard_files
from surefoot._tensors.layouts import local
from surefoot._tensors.trees import map_leaves

logger = logging.getLogger("surefoot")

_VERSION = 1


class Shelf(Protocol):
    """Snapshots by step. All ranks call each method together."""

    def steps(self) -> list[int]: ...
    def put(self, step: int, state: State, evict: list[int]) -> None: ...
    def get(self, step: int) -> State: ...
    def drop(self, steps: list[int]) -> None: ...


class MemoryShelf:
    def __init__(self) -> None:
        self._states: dict[int, State] = {}

    def steps(self) -> list[int]:
        return sorted(self._states)

    def put(self, step: int, state: State, evict: list[int]) -> None:
        self.drop(evict)  # first, so that the budget holds at every moment
        self._states[step] = copy_tree(state, "cpu")

    def get(self, step: int) -> State:
        return self._states[step]

    def drop(self, steps: list[int]) -> None:
        for step in steps:
            self._states.pop(step, None)


class DiskShelf:
    """A file per rank and step, which appears whole or not at all. Sharded tensors go in a folder beside it."""

    def __init__(self, directory: Folder, run: Run) -> None:
        self.directory = Path(directory).absolute()
        self._run, self._ranks = run, run.ranks
        self._suffix = f"-rank{run.ranks.rank}-of{run.ranks.size}.pt"

    def steps(self) -> list[int]:
        names = (re.fullmatch(rf"step-(\d+){self._suffix}", path.name) for path in self.directory.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def put(self, step: int, state: State, evict: list[int]) -> None:
        """Write a snapshot, and only when every rank has, remove older ones. A failure costs a warning."""
        failure = None
        try:
            self._write(step, state)
        except Exception as error:
            failure = str(error) or repr(error)
        failures = [failure for failure in self._ranks.gather(failure).values() if failure]
        if failures:
            logger.warning("The snapshot of step %d could not be written to %s: %s", step, self.directory, failures[0])
        self.drop([step] if failures else evict)

    def _write(self, step: int, state: State) -> None:
        state = shard_files.split_off(state, self._shards(step), self._ranks.group)
        self.directory.mkdir(parents=True, exist_ok=True)
        partial = self.directory / f"partial{self._suffix}"  # one name, so what a kill leaves is overwritten
        try:
            with partial.open("wb") as file:
                torch.save({"version": _VERSION, **map_leaves(_storable, state)}, file)
                file.flush()
                os.fsync(file.fileno())
            # A scheduler may keep objects that only running code could load. Better to learn that now.
            if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(partial):
                raise ValueError(f"the state holds {unsafe[0]}; allow it with torch.serialization.add_safe_globals")
            partial.replace(self._file(step))
        finally:
            partial.unlink(missing_ok=True)

    def get(self, step: int) -> State:
        failure = None
        try:
            state = torch.load(self._file(step), map_location="cpu", weights_only=True)
            if state["version"] != _VERSION:
                failure = f"it has format version {state['version']}, and this surefoot reads version {_VERSION}"
        except Exception as error:
            failure = str(error).partition("\n")[0] or repr(error)
        if failures := [failure for failure in self._ranks.gather(failure).values() if failure]:
            raise ValueError(f"{self._file(step)} cannot be read: {failures[0]}")
        return shard_files.fill_in(state, self._run.named_parameters(), self._shards(step), self._ranks.group)

    def drop(self, steps: list[int]) -> None:
        for step in steps:
            try:
                self._file(step).unlink(missing_ok=True)
            except OSError as error:
                logger.warning("An old snapshot could not be removed: %s", error)
            if self._ranks.leads:
                shutil.rmtree(self._shards(step), ignore_errors=True)

    def _file(self, step: int) -> Path:
        return self.directory / f"step-{step:09d}{self._suffix}"

    def _shards(self, step: int) -> Path:
        return self.directory / f"step-{step:09d}-shards"


def _storable(leaf: Any) -> Any:
    if isinstance(leaf, np.generic):  # as from a schedule that uses np.cos; `weights_only` refuses these
        return leaf.item()
    return local(leaf).detach() if isinstance(leaf, torch.Tensor) else leaf
