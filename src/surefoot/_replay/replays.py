"""Runs the replays of one question, within its time limit."""

import math
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, NoReturn

import torch
from torch import Tensor

from surefoot._compat.dispatch import Call
from surefoot._compat.graph import has_nodes_outside, nodes_made
from surefoot._distributed.parallel import ParallelModel
from surefoot._failures import failures, ignoring_failures
from surefoot._replay.lockstep import Lockstep
from surefoot._replay.quiet import warnings_ignored
from surefoot._replay.recorded_step import RecordedStep
from surefoot._replay.sandbox import Sandbox, sandboxed
from surefoot._replay.trials import Observer, Outcome, OutOfStep, ReplayRefused, Trial, WouldCommunicate
from surefoot._state import optimizer
from surefoot._tensors.layouts import local
from surefoot._tensors.losses import checked_loss
from surefoot._tensors.scan import DeferredScalar, add, deferred, read, square_sum
from surefoot._tensors.trees import batch_tensors, copy_batch
from surefoot._tensors.upcast import in_float32


@dataclass
class Settings:
    """What a replayer shares with its replays."""

    run: ParallelModel
    seconds: float
    may_leave_traces: bool
    is_running: bool = False
    #: Whether DDP has seen a forward pass, and would take a replay's gradients for those that it waits for.
    ddp_is_waiting: bool = False


class _NeedsGraph(Exception):
    """A replay has kept no activations, and its loss turns out to be computed from a gradient."""


class _GradientNorms:
    """The squared norms of a replay's gradients, which can be freed as they come. The run's own may still be alive."""

    def __init__(self) -> None:
        self._freed: dict[int, list[DeferredScalar]] = {}

    def free(self, leaf: Tensor) -> None:
        self._freed.setdefault(id(leaf), []).append(square_sum(optimizer.gradients_of([leaf])))
        leaf.grad = None

    def has(self, leaf: Tensor) -> bool:
        return id(leaf) in self._freed or leaf.grad is not None

    def total(self, leaves: list[Tensor]) -> DeferredScalar:
        freed = (square for leaf in leaves for square in self._freed.get(id(leaf), ()))
        return add([*freed, square_sum(optimizer.gradients_of(leaves))])


class Replays:
    """`Replayer` makes one for each question. Only `run` calls the user's code."""

    def __init__(
        self,
        settings: Settings,
        steps: Mapping[Any, RecordedStep],
        obstacle: Callable[[Hashable], str | None],
        context: Any,
        lockstep: Lockstep | None = None,
    ) -> None:
        self._settings, self._run, self._context, self._lockstep = settings, settings.run, context, lockstep
        self.model, self.steps = settings.run.model, steps
        #: FSDP1 and ZeRO 3 cannot be brought back from a pass that has ended halfway, as one on other inputs may.
        self.can_vary_inputs = not (self._run.parallel.sharded and self._run.parallel.sharding.is_flat)
        #: Returns a clause on why a step may not be replayed, or None.
        self.obstacle = cache(obstacle)
        #: Whether an engine has hooks in the graph, which no other backward pass may set off.
        self.is_sharded = self._run.parallel.sharded or self._run.parallel.sharding.hides_gradients
        self.count, self.is_in_step = 0, lockstep is not None
        #: Why a replay was last refused.
        self.refusal: str | None = None
        self.met_a_collective = False
        # The other ranks wait meanwhile, and must be far from their timeout when the answer comes.
        self._seconds = min(settings.seconds, self._run.ranks.timeout / 4)
        self._deadline = time.monotonic() + self._seconds
        #: What has cut the running replay short. The user's code may have caught it.
        self._interruption: Exception | None = None
        self._needs_graph = self._uses_other_threads = False

    def __enter__(self) -> "Replays":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None or issubclass(kind, Exception):
            self._take_part_until(None)

    def run(
        self, label: Hashable, *, observer: Observer | None = None, gradients_of: Sequence[Tensor] = (), **changes: Any
    ) -> Outcome:
        """Replay a step with the `changes` that a `Trial` has. Raise `ReplayRefused`, or what the step raises."""
        trial = Trial(label, **changes)
        try:
            if obstacle := self.obstacle(label):
                raise ReplayRefused(obstacle)
            with suppress(_NeedsGraph):
                self._take_part_until(trial)
                return self._replay(trial, observer, gradients_of)
            return self.run(label, observer=observer, gradients_of=gradients_of, **changes)
        except ReplayRefused as refusal:
            self.refusal = str(refusal)
            self.met_a_collective |= isinstance(refusal, WouldCommunicate)
            raise
        except torch.OutOfMemoryError:
            self.refusal = "the device has too little free memory"
            raise

    def _take_part_until(self, wanted: Trial | None) -> None:
        """Run the trials that other ranks have asked for first."""
        while self._lockstep:
            trial = self._lockstep.choose(wanted, is_late=time.monotonic() > self._deadline)
            if trial == wanted:
                return
            if trial is None:
                raise self._out_of_time()
            with ignoring_failures():
                self._replay(trial, None, ())

    def _out_of_time(self) -> ReplayRefused:
        return ReplayRefused(f"the time limit of {self._seconds:.3g} seconds was reached")

    def _replay(self, trial: Trial, observer: Observer | None, gradients_of: Sequence[Tensor]) -> Outcome:
        step, self._interruption = self.steps[trial.label], None
        self.count += 1
        refuse = None if self._settings.may_leave_traces else self._refuse
        try:
            self._settings.is_running = True
            with (
                warnings_ignored() if trial.inputs else nullcontext(),
                self._run.parallel.isolated(),
                sandboxed(self.model, step, self._before_operation, refuse) as sandbox,
            ):
                sandbox.set_gradients_aside(gradients_of)
                sandbox.substitute(trial.weights(self._context) if trial.weights else ())
                loss, own = self._passes(trial, step, sandbox, observer, gradients := _GradientNorms())
                sandbox.checks.verify()
                if observer:
                    observer.conclude()
                loss, own, *squares = read([loss, own, *(gradients.total([p]) for p in gradients_of)])
                norms = [math.sqrt(square) / trial.loss_scale for square in (own, *squares)]
                known = (norm if gradients.has(p) else None for p, norm in zip(gradients_of, norms[1:], strict=True))
                outcome = Outcome(loss, norms[0], tuple(known), sandbox.uses_rng)
        except failures():
            if self._interruption is None:
                raise
        finally:
            self._settings.is_running = False
            if self._lockstep:
                self._lockstep.end_trial()
        if self._interruption:
            raise self._interruption
        return outcome

    def _passes(
        self, trial: Trial, step: RecordedStep, sandbox: Sandbox, observer: Observer | None, gradients: _GradientNorms
    ) -> tuple[DeferredScalar, DeferredScalar]:
        """Return the loss, and the square of this rank's own gradient norm."""
        part, sharding = step.part(trial.inputs) if trial.inputs else step, self._run.parallel.sharding
        inputs = part.inputs if trial.inputs else copy_batch(step.inputs)
        if self._uses_other_threads and trial.inputs and _shapes(inputs) != _shapes(step.inputs):
            raise ValueError("kernels on other threads are not checked, so the batch must keep its size")
        squares: list[DeferredScalar] = []
        first_node = nodes_made()
        observer = observer or Observer()
        on_gradient = None if observer.reads_gradients or sharding.gathers or sharding.is_flat else gradients.free
        backward = sandbox.backward_unseen if self._settings.ddp_is_waiting else sandbox.backward
        with observer.watching(inputs):
            try:
                with in_float32() if trial.float32 else nullcontext(), self._activations_for(trial):
                    loss = loss_of(part, self._run.given_model, inputs)
            except failures() as error:
                if self._interruption or isinstance(error, torch.OutOfMemoryError) or not observer.observe_error(error):
                    raise
                return math.nan, 0.0
            if trial.inputs is None and not self._uses_other_threads:
                self._uses_other_threads = has_nodes_outside(loss, range(first_node, nodes_made()))
            is_wanted = observer.observe_loss(loss)
            if trial.backward and loss.requires_grad and is_wanted:
                # Isolated flat shards leave the gradients in place, and FSDP2 still averages them.
                tap = (
                    nullcontext() if sharding.is_flat else sharding.tapped(lambda own: squares.append(square_sum(own)))
                )
                with tap:
                    leaves = backward(loss if trial.loss_scale == 1 else loss * trial.loss_scale, on_gradient)
                squares.append(
                    square_sum(sharding.unreduced()) if squares else gradients.total(self._run.trained(leaves))
                )
            elif trial.backward and loss.requires_grad and self._lockstep:
                with ignoring_failures():  # only the other ranks need it
                    backward(loss * trial.loss_scale, None)
                self._interruption = None
        return deferred(local(loss).detach()), add(squares)

    @contextmanager
    def _activations_for(self, trial: Trial) -> Iterator[None]:
        """Save none without a backward pass. `no_grad` would do that too, but modules have other code for it."""
        if trial.backward or self._needs_graph or self._run.parallel.sharded:
            yield
            return
        try:
            with torch.autograd.graph.saved_tensors_hooks(lambda _: None, self._ask_for_graph):
                yield
        except RuntimeError as error:
            if "saved tensor hooks" in str(error):  # torch.func refuses them
                self._ask_for_graph(None)
            raise

    def _ask_for_graph(self, _: object) -> NoReturn:
        self._needs_graph, self._interruption = True, _NeedsGraph()
        raise self._interruption

    def _refuse(self, reason: str) -> NoReturn:
        self._interruption = ReplayRefused(reason)
        raise self._interruption

    def _before_operation(self, call: Call) -> None:
        try:
            if self._interruption:
                raise self._interruption
            if time.monotonic() > self._deadline:
                raise self._out_of_time()
            if len(members := call.ranks()) > 1:
                if self._lockstep is None or not set(members) <= set(self._run.ranks.members):
                    raise WouldCommunicate("the step communicates with other ranks")
                self._lockstep.before_collective(call, members)
        except (ReplayRefused, OutOfStep) as interruption:
            self._interruption = interruption
            raise


def loss_of(step: RecordedStep, model: Any, inputs: Any) -> Tensor:
    """Code that exits on a NaN would otherwise end the run from inside an experiment."""
    try:
        return checked_loss(step.loss_fn(model, inputs))
    except SystemExit as leaving:
        raise RuntimeError("the step has exited") from leaving


def _shapes(batch: Any) -> list[torch.Size]:
    return [tensor.shape for tensor in batch_tensors(batch) if not tensor.is_nested]
