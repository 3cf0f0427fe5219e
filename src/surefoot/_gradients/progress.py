"""Counts forward passes, and shows a bar once a check has turned out to be long."""

import time

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

_PATIENCE_SECONDS = 2.0
_REFRESH_SECONDS = 0.1


class PassCounter:
    """The bar is drawn on standard error, only if that is a terminal, and is erased at the end."""

    def __init__(self) -> None:
        self.passes = 0
        console = Console(stderr=True)
        self._bar = Progress(
            TextColumn("{task.description}"),
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("tensors, {task.fields[passes]:,} forward passes"),
            TimeElapsedColumn(),
            console=console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._bar.add_task("Checking gradients", total=None, passes=0)
        self._due = time.monotonic() + _PATIENCE_SECONDS if console.is_terminal else float("inf")

    def count_pass(self) -> None:
        """Count a forward pass, and redraw if it is time to."""
        self.passes += 1
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + _REFRESH_SECONDS
            self._bar.start()
            self._bar.update(self._task, passes=self.passes, refresh=True)

    def show(self, stage: str, done: int, total: int) -> None:
        """Name the stage that the check is in, and how many tensors are through it."""
        self._bar.update(self._task, description=stage, completed=done, total=total)

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
