"""Keeps Lightning from deleting or overwriting a good checkpoint while `guard.healthy` is false."""

import logging
import os
from collections.abc import Callable
from typing import Any

from fsspec.core import url_to_fs
from lightning.pytorch import Trainer

from surefoot._patching import wrap
from surefoot.integrations._attachment import Attachment
from surefoot.integrations._good_checkpoints import GoodCheckpoints

logger = logging.getLogger("surefoot")


class CheckpointKeeper:
    """A checkpoint that is kept longer than Lightning meant to is removed once a healthy one has been written."""

    def __init__(self, trainer: Trainer, attachment: Attachment, good: GoodCheckpoints, resumed_from: Any) -> None:
        self._trainer, self._attachment, self._good = trainer, attachment, good
        if resumed_from:
            good.saved(_absolute(resumed_from), is_good=not attachment.checkpoints.latest_is_troubled)
        self._kept: set[str] = set()
        self.close = wrap(trainer.strategy, "remove_checkpoint", self._remove)

    def save(self, save: Callable[[], None], path: Any, *, together: bool, is_damaged: bool) -> None:
        path, checkpoints, healthy = _absolute(path), self._attachment.checkpoints, self._attachment.healthy
        if not healthy and path not in checkpoints.troubled:
            self._move_aside(path, together=together)
        checkpoints.note(path, healthy=healthy)
        save()
        self._good.saved(path, is_good=healthy and not is_damaged)
        self._kept.discard(path)
        while healthy and self._kept:
            self._trainer.strategy.remove_checkpoint(self._kept.pop())

    def _move_aside(self, path: str, *, together: bool) -> None:
        """Rename a file that is about to be overwritten, such as last.ckpt."""
        (stem, suffix), checkpoints = os.path.splitext(path), self._attachment.checkpoints
        aside, files = f"{stem}-before-trouble{suffix}", url_to_fs(path)[0]
        if self._trainer.is_global_zero and files.exists(path):
            if files.exists(aside):
                files.rm(aside, recursive=True)
            files.mv(path, aside, recursive=True)
            self._kept.add(aside)
            logger.warning("The run is not healthy, so the earlier %s is kept as %s.", path, aside)
        self._good.renamed(path, aside)
        if checkpoints.last_good == path:
            checkpoints.last_good = aside
        if together:  # other ranks may write shards into that folder
            self._trainer.strategy.barrier()

    def _remove(self, remove: Callable[[Any], None], filepath: Any) -> None:
        path, troubled = _absolute(filepath), self._attachment.checkpoints.troubled
        if path in troubled:
            troubled.remove(path)
        elif not self._attachment.healthy:
            return self._kept.add(path)
        self._good.removed(path)
        return remove(filepath)


def _absolute(path: Any) -> str:
    return str(path) if "://" in str(path) else os.path.abspath(path)
