"""The progress display: a bar in a terminal, a rewritten line in a notebook, and plain lines in a log."""

import sys
from time import monotonic

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeRemainingColumn

from surefoot._records.text import printable
from surefoot.callbacks import Callback, State

_SECONDS_BETWEEN_DRAWS = 0.1
_SECONDS_BETWEEN_LOG_LINES = 30.0


class ProgressDisplay(Callback):
    """Shows the current phase, and leaves a line per epoch. Between draws, a step only reads the clock."""

    def __init__(self) -> None:
        self._bar: tuple[Progress, TaskID] | None = None
        self._rewritten_width = 0

    def on_start(self, state: State) -> None:
        self._console = Console(stderr=True)
        self._in_notebook = self._console.is_jupyter
        self._in_terminal = self._console.is_interactive and not self._in_notebook
        live = self._in_notebook or self._in_terminal
        self._interval = _SECONDS_BETWEEN_DRAWS if live else _SECONDS_BETWEEN_LOG_LINES

    def on_start_epoch(self, state: State) -> None:
        self._began = monotonic()
        self._next_draw = self._began + self._interval
        self._title = f"Epoch {state.epoch + 1}/{state.max_epochs}" if state.phase == "train" else "Evaluation"

    def on_step_training(self, state: State) -> None:
        if monotonic() >= self._next_draw:
            self._draw(state)
            self._next_draw = monotonic() + self._interval

    on_step_validation = on_step_training

    def on_end_training(self, state: State) -> None:
        self._clear()
        if state.stop_training:
            self._print(f"{self._title} stopped  {_metrics(state, running=False)}")

    def on_end_epoch(self, state: State) -> None:
        self._clear()
        self._print(f"{self._title}  {_metrics(state, running=False)}  {monotonic() - self._began:.1f} s")

    def on_end(self, state: State) -> None:
        self._clear()

    def _draw(self, state: State) -> None:
        title, done = f"{self._title} {state.phase}", state.batch_index + 1
        metrics = _metrics(state, running=state.phase == "train")
        line = f"{title} {done}/{state.steps or '?'}  {metrics}"
        if self._in_terminal:
            self._bar = self._bar or self._new_bar(state.steps)
            bar, task = self._bar
            bar.update(task, description=title, completed=done, metrics=metrics, refresh=True)
            bar.start()  # only now, so that its first frame is not empty; a second start does nothing
        elif self._in_notebook:
            self._rewritten_width = max(self._rewritten_width, len(line))
            self._print(f"\r{line:<{self._rewritten_width}}", end="")
        else:
            self._print(line)

    def _new_bar(self, total: int | None) -> tuple[Progress, TaskID]:
        bar = Progress(
            TextColumn("{task.description}"),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.fields[metrics]}", markup=False),
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=sys.stdout.isatty(),  # output that goes to a file must stay there
        )
        return bar, bar.add_task("", total=total, metrics="")

    def _clear(self) -> None:
        if self._bar is not None:
            self._bar[0].stop()
        if self._rewritten_width:
            self._print(f"\r{' ' * self._rewritten_width}\r", end="")
        self._bar, self._rewritten_width = None, 0

    def _print(self, text: str, end: str = "\n") -> None:
        # A notebook shows stderr as an error.
        print(text, end=end, file=sys.stdout if self._in_notebook else sys.stderr, flush=True)


def _metrics(state: State, *, running: bool) -> str:
    shown = [
        f"{name} {value:.4g}"
        for name, value in state.metrics.items()
        if isinstance(value, float) and str(name).startswith("running_") == running
    ]
    if skipped := state.metrics.get("skipped"):
        shown.append(f"skipped {skipped}")
    return printable("  ".join(shown))
