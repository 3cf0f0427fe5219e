"""Traces one pass until a non-finite or invalid value does harm, and describes where that value came from."""

import linecache
import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from surefoot._compat.dispatch import Call, OpDispatchMode
from surefoot._compat.graph import accumulating_leaf
from surefoot._diagnosis.batch_dim import SEQUENCE_LAYERS, Guess
from surefoot._diagnosis.hint_rules import has_no_labels
from surefoot._diagnosis.hints import harm_clause, write_hint
from surefoot._diagnosis.invalid_arguments import checked_tensors, hint_for, invalid_argument
from surefoot._diagnosis.provenance import Kind, Origin, PathStep, Provenance, allocates
from surefoot._diagnosis.reads import Reads
from surefoot._diagnosis.sample_axes import SampleAxes
from surefoot._diagnosis.sites import Site
from surefoot._diagnosis.tracker import Tracker
from surefoot._diagnosis.update import try_update
from surefoot._failures import failures
from surefoot._records import Diagnosis, Hop
from surefoot._records.diagnosis import Cause, Phase
from surefoot._records.input_names import public_path
from surefoot._replay import Observer, OutOfStep, RecordedStep, ReplayRefused
from surefoot._replay.kernel_checks import InvalidArgument
from surefoot._state.modules import parameters_in, without_fsdp
from surefoot._state.optimizer import parameters_of
from surefoot._tensors.scan import is_finite, nonfinite_among
from surefoot._tensors.summaries import summarize
from surefoot._tensors.trees import parse_batch

logger = logging.getLogger("surefoot")

_CONTEXT_LINES = 3


class Trace(Observer):
    """Follows non-finite values through one replay. With `tries_update`, the update of a healthy one is tried too.

    It changes no result and issues no collective. It counts only if its `reads` were right. After a failure
    of its own it logs, and only lets operations through.
    """

    reads_gradients = True

    def __init__(
        self,
        model: nn.Module,
        guess: Guess,
        optimizers: Sequence[Optimizer],
        step: RecordedStep,
        reads: Reads,
        *,
        tries_update: bool,
    ) -> None:
        self._model, self._guess, self._step, self._other_modules = model, guess, step, step.modules
        self._all_optimizers, self._optimizers = optimizers, optimizers if tries_update else ()
        self._reads = reads
        self._tracker = Tracker(model, SampleAxes(0), reads)  # until the batch has been read
        self._finite_buffers: set[str] = set()
        self._failed = self._divides_all = self._is_inspecting = False
        self._found: Diagnosis | None = None
        self._gradient_origin: object = None
        #: What the replay showed. None if it was healthy, or harmed only by another rank's values.
        self.diagnosis: Diagnosis | None = None

    @contextmanager
    def watching(self, inputs: Any) -> Iterator[None]:
        self._parameters = _named_parameters(self._model, self._all_optimizers)
        self._names = {id(parameter): name for name, parameter in self._parameters.items()}
        with ExitStack() as undo:
            with self._inspecting():
                self._read_inputs(inputs)
            # Nodes are numbered by thread, so the backward pass must stay on this one to be matched.
            undo.enter_context(torch.autograd.set_multithreading_enabled(False))
            for module in self._model.modules():
                if isinstance(module, SEQUENCE_LAYERS):
                    undo.enter_context(module.register_forward_pre_hook(self._check_sequence))
            undo.enter_context(OpDispatchMode(self._handle))
            yield
            with self._inspecting():
                self._check_state()

    def observe_loss(self, loss: Tensor) -> bool:
        """Take the loss for the harm if it is not finite, or else a buffer that has become non-finite."""
        with self._inspecting():
            source = None if self._failed else self._tracker.blame(loss)
            if source and source.origin.identity == self._gradient_origin:  # the step ran its own backward pass
                self._found = None
            self._report("forward", "the loss", loss, source)
            if self._is_looking:
                self._check_buffers()
        return self._found is None

    def observe_error(self, error: Exception) -> bool:
        """Take an error for the harm, if it was raised over a non-finite or invalid value."""
        if not self._is_looking:
            return self._found is not None
        with self._inspecting():
            argument = invalid_argument(error)
            tensors = checked_tensors(error) if argument is None else []
            if argument and not is_finite(argument.tensor[argument.invalid]):
                tensors = [(f"the {argument.name} of {argument.op}", argument.tensor)]
            for what, tensor in tensors:
                if (source := self._tracker.blame(tensor)) and source.origin.kind is not Kind.DELIBERATE:
                    self._report("forward", what, tensor, source)
                    if source.origin.kind is Kind.REMOTE and self._found is None:
                        return True
            if argument and self._found is None:
                self._found = self._describe_invalid(argument, self._tracker.sites.of_error(argument.op, error))
            if self._found is None and not self._reads.were_right():
                return True
        return self._found is not None

    def conclude(self) -> None:
        if self._found:
            size = None if self.is_refuted else self._tracker.axes.size or None
            self.diagnosis = replace(self._found, batch_size=size)
        elif not self._failed and self._reads.were_right():
            with self._contained():
                self.diagnosis = try_update(self._parameters, self._optimizers)

    @property
    def is_refuted(self) -> bool:
        """Whether the pass treated the supposed samples as something else: steps in time, or fields."""
        return self._tracker.axes.is_refuted

    @property
    def _is_looking(self) -> bool:
        return self._found is None and not self._failed

    @contextmanager
    def _contained(self) -> Iterator[None]:
        try:
            yield
        except (ReplayRefused, OutOfStep, torch.OutOfMemoryError):
            raise
        except failures():
            self._failed = True
            if self._reads.were_right():
                logger.warning("Tracing failed, so this step may go unexplained.", exc_info=True)

    @contextmanager
    def _inspecting(self) -> Iterator[None]:
        """Keep the trace's own operations, outside `_handle`, from being traced."""
        self._is_inspecting = True
        try:
            with self._contained(), torch.no_grad():
                yield
        finally:
            self._is_inspecting = False

    def _read_inputs(self, inputs: Any) -> None:
        batch = parse_batch(inputs)
        layout, alternative, is_close = self._guess
        axes = SampleAxes(layout.size, alternative.size if alternative and is_close else None)
        self._tracker = Tracker(self._model, axes, self._reads)
        self._divides_all = layout.divides_all(batch)
        initial, in_model = self._tracker.initial, set(map(id, parameters_in(self._model)))
        for module in self._other_modules:
            initial.add_module(module, type(module).__name__)
        initial.add_parameters({name: p for name, p in self._parameters.items() if id(p) not in in_model})
        initial.add_module(self._model)  # last, so that its names hold for tensors that others share
        initial.add_batch(layout.entries(batch), self._step)
        buffers = dict(self._model.named_buffers())
        self._finite_buffers = buffers.keys() - dict(nonfinite_among(buffers.items()))

    def _handle(self, call: Call) -> Any:
        if self._is_inspecting:
            return call.run()
        copies = {}
        if self._is_looking:
            with self._contained():
                copies = self._tracker.before(call)
        result = call.run()
        if self._is_looking:
            with self._contained(), self._reads.about(call, copies, result):
                self._tracker.after(call, copies, result)
                if (leaf := accumulating_leaf()) is not None and self._is_trained(leaf) and not allocates(call.op.name):
                    for gradient in call.outputs(result):
                        self._check_gradient(self._names.get(id(leaf)), gradient)
        return result

    def _is_trained(self, leaf: Tensor) -> bool:
        """Return whether a leaf of the graph is a parameter, and not from the batch or made by the step."""
        return isinstance(leaf, nn.Parameter) or id(leaf) in self._names or not self._tracker.producers.knows(leaf)

    def _check_sequence(self, module: Any, args: tuple[Any, ...]) -> None:
        with self._contained():
            if args and isinstance(args[0], Tensor) and args[0].dim() == 3:
                self._tracker.axes.check_sequence(args[0], module.batch_first)

    def _check_buffers(self) -> None:
        for name, buffer in nonfinite_among(self._model.named_buffers()):
            if name in self._finite_buffers:
                self._report("forward", f"the buffer {name}", buffer, self._tracker.blame(buffer), name)

    def _check_gradient(self, name: str | None, gradient: Tensor) -> None:
        if source := self._tracker.blame(gradient):
            self._check_buffers()
            self._gradient_origin = None if self._found else source.origin.identity
            self._report("backward", f"the gradient of {name or 'a parameter'}", gradient, source, name)

    def _check_state(self) -> None:
        """Look for harm that no operation was seen to do, while the taint is still current."""
        if not self._is_looking:
            return
        self._check_buffers()
        for name, parameter in nonfinite_among(self._parameters.items()):
            if name not in self._tracker.initial.masking_parameters:
                self._report("forward", f"the parameter {name}", parameter, self._tracker.blame(parameter), name)
        for name, gradient in nonfinite_among((n, p.grad) for n, p in self._parameters.items() if p.grad is not None):
            self._check_gradient(name, gradient)

    def _report(
        self, phase: Phase, what: str, tensor: Tensor, source: Provenance | None, name: str | None = None
    ) -> None:
        """Record the first harm. `name` is that of the buffer, or of the parameter whose gradient it is."""
        if source is None or source.origin.kind is Kind.REMOTE or self._found:
            return
        origin, harmed = source.misuse or source.origin, summarize(what, tensor)
        site, record = origin.site, origin.record
        is_forward = origin.kind is Kind.INPUT or bool(site and not site.is_derivative)
        hint, cause = write_hint(origin, only_in_gradient=is_forward and phase == "backward")
        samples, likely_cause = self._blame_samples(source.samples, origin)
        if is_forward and record and record.uses_only_data and not record.has_infinity:
            likely_cause = "batch"
        diagnosis = Diagnosis(
            phase="input" if origin.kind is Kind.INPUT else "parameter" if origin.kind is Kind.STATE else phase,
            path=origin.name and public_path(self._step.inputs, origin.name) if origin.kind is Kind.INPUT else None,
            tensor={Kind.STATE: origin.name, Kind.INPUT: None}.get(origin.kind, name),
            samples=samples,
            hint=hint,
            harm=harm_clause(harmed),
            cause=cause or likely_cause,
            reproduced=True,
            spread=tuple(map(_hop, source.steps)),
            tensors=(*filter(None, [*record.operands.values(), record.output] if record else []), harmed),
        )
        if origin.kind is Kind.UNTRACED:  # its site is only where the memory was allocated
            self._found = replace(diagnosis, module=site.module if site else None)
        else:
            self._found = _located(diagnosis, site or (source.steps[0].site if source.steps else None))

    def _describe_invalid(self, argument: InvalidArgument, site: Site) -> Diagnosis:
        axes, producer = self._tracker.axes, self._tracker.producers.of(argument.tensor)
        samples, cause = self._blame_samples(axes.samples_of(axes.tag(argument.tensor), argument.invalid), None)
        diagnosis = Diagnosis(
            phase="forward",
            tensor=producer.name,
            samples=samples,
            hint=hint_for(argument, producer),
            harm=f"the {argument.name} of {argument.op} is invalid",
            cause="model" if producer.name else cause,
            reproduced=True,
            tensors=(summarize(argument.name, argument.tensor),),
        )
        return _located(diagnosis, site)

    def _blame_samples(
        self, samples: frozenset[int] | None, origin: Origin | None
    ) -> tuple[list[int] | None, Cause | None]:
        """Return the samples to name, of those that the values came from, and the cause that they imply."""
        size = self._tracker.axes.size
        if self.is_refuted:
            return None, None
        if size == 1:  # only the mechanism can tell a bad sample from a bad model, or from too small a batch
            has_bad_value = origin and samples and (origin.kind is Kind.INPUT or origin.rows)
            return [0] if has_bad_value or (origin and origin.record and has_no_labels(origin.record)) else None, None
        if samples and (len(samples) < size or (origin and origin.rows)):
            return sorted(samples), "batch"
        return None, "model" if samples and self._divides_all else None


def _named_parameters(model: nn.Module, optimizers: Iterable[Optimizer]) -> dict[str, Tensor]:
    """Return the model's parameters, and the optimizers' other tensors, which are named by their position."""
    named: dict[str, Tensor] = {without_fsdp(name): p for name, p in model.named_parameters()}
    known = set(map(id, named.values()))
    others = (p for optimizer in optimizers for p in parameters_of(optimizer) if id(p) not in known)
    return named | {f"optimizer.params.{index}": parameter for index, parameter in enumerate(others)}


def _hop(step: PathStep) -> Hop:
    site = step.site
    phase: Phase = "backward" if site.is_derivative else "forward"
    return Hop(site.op, phase, site.module, site.line.locate() if site.line else None, int(step.bad), step.total)


def _located(diagnosis: Diagnosis, site: Site | None) -> Diagnosis:
    if site is None:
        return diagnosis
    diagnosis = replace(diagnosis, op=site.op, module=site.module)
    if (line := site.user or site.library) is None:
        return diagnosis
    numbers = range(max(1, line.lineno - _CONTEXT_LINES), line.lineno + _CONTEXT_LINES + 1)
    texts = ((number, linecache.getline(line.filename, number)) for number in numbers)
    return replace(
        diagnosis,
        filename=line.filename,
        lineno=line.lineno,
        function=line.function,
        source=line.locate().source or None,
        context=tuple((number, text.rstrip()) for number, text in texts if text),
        library=site.library.locate() if site.library else None,
    )
