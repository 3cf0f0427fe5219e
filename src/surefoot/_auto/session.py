"""`surefoot.auto()`: waits for the program's first optimizer or trainer, and reports at the end."""

import atexit
import gc
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import fields
from functools import partial
from importlib import import_module
from types import TracebackType
from typing import TYPE_CHECKING, Any

from surefoot._auto import pyro
from surefoot._auto.summary import Summary
from surefoot._auto.tracebacks import hide_own_frames
from surefoot._auto.unguarded import UnguardedRuns
from surefoot._failures import ignoring_failures
from surefoot._options import Options
from surefoot._patching import PatchGroup, around
from surefoot._state.loads import note_load

if TYPE_CHECKING:
    from surefoot._auto.discovery import Discovery
    from surefoot._guard import Guard

DEFAULTS: dict[str, Any] = {"on_fault": "skip", "drop_samples": True}
_OBJECTS = ("scheduler", "scaler", "extra_state", "process_group")


def auto(**guard_options: Any) -> "Session":
    """Guard every optimizer in this process, those that exist and those to come, and print a summary at exit.

    It takes the options of `Guard`, but by default `on_fault` is "skip" and `drop_samples` is True, and a run that is
    past the limits is reported as lost, not stopped. A second call replaces the options. The result has `guards` and
    `close()`, prints as the summary, and is a context manager.
    """
    options = checked_options(guard_options)
    if Session.current:
        Session.current.replace_options(options)
    else:
        Session.current = Session(options)
    return Session.current


def checked_options(given: dict[str, Any]) -> dict[str, Any]:
    """Add the defaults, and check the options as `Guard` will."""
    names = [*(option.name for option in fields(Options)), *_OBJECTS]
    if unknown := sorted(given.keys() - names):
        raise TypeError(f"auto has no option {unknown[0]!r}. It takes {', '.join(names)}.")
    options: dict[str, Any] = DEFAULTS | {"drop_samples": given.get("on_fault") != "stop"} | given
    Options(**{name: value for name, value in options.items() if name not in _OBJECTS})
    if options.get("notify"):
        import_module("surefoot._alerts.outbox").checked_urls(options["notify"])
    return options


class Session:
    """What `auto` has installed. The rest of surefoot is imported only when the program builds something to guard.

    An earlier import could come in the middle of the program's own import of a module that surefoot needs.
    """

    current: "Session | None" = None

    def __init__(self, options: dict[str, Any]) -> None:
        self.options, self.summary = options, Summary(options)
        #: False in the program's child processes, most of which are not meant to train.
        self.reports_nothing_guarded = True
        self.prints_summary = True
        self._discovery: Discovery | None = None
        self._process, self._tracks_rows = os.getpid(), False
        self._undo = ExitStack()
        atexit.register(self._at_exit)
        self._undo.callback(atexit.unregister, self._at_exit)
        self._undo.callback(self.summary.close)
        self._undo.callback(_PATCHES.subscribe(self))
        self._unguarded = UnguardedRuns(self.summary)
        self._undo.callback(self._unguarded.close)
        self._undo.callback(pyro.PATCHES.subscribe(self))
        if "torch" in sys.modules:
            self.track_rows()
            for each in gc.get_objects():
                if issubclass(type(each), sys.modules["torch"].optim.Optimizer) and "param_groups" in vars(each):
                    self.note_optimizer(each)

    @property
    def guards(self) -> list["Guard"]:
        """The process's open guards, oldest first. Each lives only as long as its optimizers."""
        return self._discovery.guards if self._discovery else []

    def replace_options(self, options: dict[str, Any]) -> None:
        if options != self.options:
            self.options.clear()
            self.options.update(options)
            if self._discovery:
                self._discovery.start_over()

    def close(self) -> None:
        """Stop looking for optimizers, and close the guards that were built for them."""
        self._undo.close()
        if Session.current is self:
            Session.current = None

    def on_close(self, callback: Callable[[], object]) -> None:
        self._undo.callback(callback)

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.explain(error)
        self.close()

    def explain(self, error: BaseException | None) -> None:
        if error and self._discovery and os.getpid() == self._process:
            self._discovery.explain(error)

    def __repr__(self) -> str:
        return str(self.summary) if self.summary else "surefoot: on, and waiting for an optimizer to step."

    def note_optimizer(self, optimizer: Any) -> None:
        with self.summary.noting_refusal(type(optimizer).__name__):
            if self._discovery is None:
                from surefoot._auto.discovery import Discovery
                from surefoot._auto.freed_runs import explaining_freed_runs

                self._discovery = Discovery(self.options, self.summary, self._unguarded)
                self._undo.callback(self._discovery.close)
                self._undo.enter_context(explaining_freed_runs())
            self._discovery.note(optimizer)

    def track_rows(self, _loader: object = None) -> None:
        """A loader sends indices to its workers before the first step, and only a tracker that exists sees them."""
        if not self._tracks_rows:
            self._tracks_rows = True
            with ignoring_failures():  # surefoot cannot load here, which is reported for the first optimizer
                self._undo.callback(import_module("surefoot._data").RowTracker().close)

    def _at_exit(self) -> None:
        if os.getpid() != self._process:
            return
        if self._discovery:
            self._discovery.count_last_steps()
        self.summary.close_logs()
        if self.summary.is_first_rank and self.prints_summary and (self.summary or self.reports_nothing_guarded):
            with suppress(OSError, ValueError):  # the program has closed a stream
                sys.stdout.flush()
                print(self.summary, file=sys.stderr)


def _built(note: Callable[[Session, Any], None], init: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    init(*args, **kwargs)
    if not sys.modules["torch"].compiler.is_compiling() and Session.current:
        note(Session.current, args[0])


def _load_weights(load: Callable[..., Any], module: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    result = load(module, state_dict, *args, **kwargs)
    with ignoring_failures():  # a lazy parameter has no shape
        note_load(module, state_dict, list(result.missing_keys), list(result.unexpected_keys))
    return result


def _train(adapter: str, train: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    with ExitStack() as stack:
        with ignoring_failures():  # without the callback, its optimizers are found as any others are
            if session := Session.current:
                callback = import_module(f"{__package__}.{adapter}").AutoGuardCallback(**session.options)
                callback.add(trainer)
                stack.callback(callback.remove, trainer)
        return train(trainer, *args, **kwargs)


def _train_inside(
    adapter: str, context: str, train: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any
) -> Any:
    """For a framework whose optimizers are not torch's, so that nothing else would guard them."""
    with ExitStack() as stack:
        if session := Session.current:
            with session.summary.noting_refusal(type(trainer).__name__):
                stack.enter_context(getattr(import_module(f"{__package__}.{adapter}"), context)(session, trainer))
        return train(trainer, *args, **kwargs)


def _excepthook(show: Callable[..., None], kind: type, error: BaseException, traceback: TracebackType | None) -> None:
    if Session.current:
        Session.current.explain(error)
        hide_own_frames(error)
    show(kind, error, error.__traceback__ or traceback)


def _exit(leave: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """No hook is called for a `SystemExit`, and by the time of `atexit` its frames have gone."""
    try:
        leave(*args, **kwargs)
    except SystemExit as error:
        if Session.current:
            Session.current.explain(error)
        raise


_PATCHES: PatchGroup[Session] = PatchGroup(
    "auto",
    excepthook=around(_excepthook),
    exit=around(_exit),
    optimizer_built=around(partial(_built, Session.note_optimizer)),
    loader_built=around(partial(_built, Session.track_rows)),
    weights_loaded=around(_load_weights),
    lightning=around(partial(_train, "lightning")),
    huggingface=around(partial(_train, "huggingface")),
    keras_fit=around(partial(_train_inside, "keras", "fitting")),
    keras_batch=around(partial(_train_inside, "keras", "training_on_batch")),
    fastai=around(partial(_train_inside, "fastai", "fitting")),
)
