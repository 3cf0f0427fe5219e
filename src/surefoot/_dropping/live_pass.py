"""Repairs one pass while the loop is inside its call of `backward`, so that the loop only sees clean gradients."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial

from torch import Tensor, nn

from surefoot._compat.backward import copy_gradient_hooks
from surefoot._compat.graph import leaves_of
from surefoot._compat.saved_tensors import release
from surefoot._dropping.redo import Forward, Redo, buffers_kept, fill_retained_gradients, gradients_zeroed, way_to_redo
from surefoot._dropping.search import SampleSearch
from surefoot._dropping.suspects import Memory
from surefoot._failures import ignoring_failures
from surefoot._recording import Recording, recorder
from surefoot._replay import RecordedStep, Replayer, ReplayRefused, Replays
from surefoot._state.components import TrainingComponents
from surefoot._step import BackwardCall, Drop, MicroBatch
from surefoot._tensors.scan import DeferredScalar, add, all_tensors_finite, deferred, is_finite, read

Question = Callable[[SampleSearch], Drop | None]


@dataclass
class LivePass:
    """A call of `backward` from one loss. Each guard may swap its `root`."""

    root: Tensor
    #: The loop's loss, without the loss scale.
    loss: Tensor
    scale: Callable[[Tensor], Tensor] | None
    run: Callable[[Tensor], None]
    #: Whether the graph, or a part of it, is meant to be used again.
    keeps_graph: bool
    input_shape: tuple[int, ...]
    #: Those of all the process's guards.
    runs: list[TrainingComponents]
    until_done: ExitStack = field(default_factory=ExitStack)


class PassRepair:
    """One guard's work on one pass. `rewind` puts the buffers back as the forward pass found them."""

    def __init__(
        self,
        components: TrainingComponents,
        replayer: Replayer,
        memory: Memory,
        live: LivePass,
        micro_batch: MicroBatch,
        recording: Recording | None,
        rewind: Callable[[], None],
    ) -> None:
        self._components, self._replayer, self._memory = components, replayer, memory
        self._live, self._micro_batch, self._rewind = live, micro_batch, rewind
        self._own_root, self._own_loss = live.root, deferred(live.loss.detach())
        self.call = BackwardCall(live.loss.detach(), live.scale, live.run, components.parallel.sync_settings())
        self._recording = recording
        self._way: RecordedStep | None = None
        self._forward: Forward | None = None
        self._drop: Drop | None = None
        #: The leaves of the run's own graph, once that has been freed.
        self._freed: list[Tensor] | None = None
        self._earlier_gradients: list[Tensor | None] | None = None

    def before_backward(self, *, heeds_loss: bool, doubts_gradients: bool, may_leave_out: bool) -> None:
        """Look at the forward pass, which costs a sync, and replace the root if it has failed."""
        components, micro_batch = self._components, self._micro_batch
        micro_batch.flags += recorder.take_flags()
        signs: list[DeferredScalar] = [components.buffers.suspicion(), *micro_batch.flags]
        signs += [self._own_loss] * heeds_loss + [math.nan] * bool(micro_batch.error)
        if components.parallel.sharded and not components.parallel.sharding.is_flat:
            if doubts_gradients or not math.isfinite(components.ranks.mean([add(signs)])[0]):
                self._repair_together()
        elif not math.isfinite(read([add(signs)])[0]) and self._has_failed(heeds_loss):
            self._repair(partial(SampleSearch.likely, is_forward=True), may_leave_out=may_leave_out)
        elif doubts_gradients and components.ranks.size > 1:  # a gradient that has been averaged cannot be taken back
            self._repair(SampleSearch.proven)
        elif doubts_gradients and (self._memory.rows or self._memory.inputs):
            self._repair(SampleSearch.suspected)
        if doubts_gradients and components.ranks.size == 1 and not (components.zero or self._is_left_out):
            self._earlier_gradients = [None if p.grad is None else p.grad.clone() for p in components.leaves()]

    def after_backward(self) -> None:
        """Take back gradients that are not finite, and run the pass again without the samples behind them."""
        earlier, components = self._earlier_gradients, self._components
        self._earlier_gradients = None
        if earlier is None or all_tensors_finite(components.gradients()):
            return
        if not all_tensors_finite(gradient for gradient in earlier if gradient is not None):
            return
        self._freed = leaves_of(self._own_root)
        # Under a loss scale, it may be an ordinary overflow.
        question = SampleSearch.proven if self._live.scale else partial(SampleSearch.likely, is_forward=False)
        root, dropped = self._live.root, self._drop.samples if self._drop else []
        self._repair(partial(SampleSearch.proven, dropped=dropped) if dropped else question)
        if self._live.root is not root:
            for leaf, gradient in zip(components.leaves(), earlier, strict=True):
                if gradient is None or leaf.grad is None or gradient.is_sparse:
                    leaf.grad = gradient
                else:
                    leaf.grad.copy_(gradient)
            self._live.run(self._live.root)

    def show_loss(self, is_step_kept: bool) -> None:
        """Give the loop the loss of the kept samples. That of none is zero, if the step has others."""
        if self._forward and not self._is_left_out:
            self._forward.show(self.call, self._recording)
        elif self._is_left_out and is_step_kept:
            self.call.zero_loss(self._recording)

    def note(self, micro_batch: MicroBatch) -> None:
        if self._drop:
            micro_batch.do_without(self._drop, self._own_loss)

    def estimate_loss(self, until_update: ExitStack, *, update_lands: bool) -> None:
        """Give the loop the loss that the pass will have if it is run again at the update. Nothing else changes."""
        self._freed = []
        (drop,) = self._ask(partial(SampleSearch.likely, is_forward=True), update_lands=update_lands) or [None]
        if drop and (rest := drop.rest):
            self._micro_batch.suspects = drop.samples
            with buffers_kept(self._components):
                self._rewind()
                loss = self._replayer.alone({0: rest}, update_lands=False).run(0).loss
            for own in (self.call.loss, *(own for own, _ in rest.terms)):
                until_update.callback(own.data.copy_, own.clone())
            rest.update_terms()
            self.call.loss.data.fill_(loss)

    @property
    def drop(self) -> Drop | None:
        return self._drop

    @property
    def _is_left_out(self) -> bool:
        return self._drop is not None and self._drop.rest is None

    def _has_failed(self, heeds_loss: bool) -> bool:
        """The quick look takes large values for bad ones."""
        if self._micro_batch.was_rejected() or (heeds_loss and not is_finite(self.call.loss)):
            return True
        return bool(self._components.buffers.beyond_repair())

    def _is_ours(self) -> bool:
        ours = set(map(id, self._components.leaves()))
        is_hidden = self._components.parallel.sharding.hides_gradients
        return is_hidden or not ours.isdisjoint(map(id, leaves_of(self._own_root)))

    def _is_shared(self) -> bool:
        """Return whether another guard's model gets gradients from the pass. It must get them as they are."""
        others = {id(leaf) for run in self._live.runs if run is not self._components for leaf in run.leaves()}
        is_alone = self._components.ranks.size == 1
        return is_alone and bool(others) and not others.isdisjoint(map(id, leaves_of(self._own_root)))

    def _search(self, question: Question, replays: Replays) -> list[Drop | None]:
        """The answer is in a list, since None stands for a question that failed."""
        if obstacle := replays.obstacle(0):
            raise ReplayRefused(obstacle)
        graph = self._live.loss if self._freed is None else None
        return [question(SampleSearch(replays, 0, self._components.buffers, self._memory, graph))]

    def _ask(self, question: Question, *, update_lands: bool = False) -> list[Drop | None] | None:
        self._way = self._way or self._replayer.contained(way_to_redo, self._micro_batch, self._recording)
        if self._way is None:
            return None
        replays = self._replayer.alone({0: self._way}, update_lands=update_lands)
        with buffers_kept(self._components), self._replayer.before_backward():
            self._rewind()
            if self._components.buffers.beyond_repair():  # an earlier pass has spoiled them
                return [None]
            return self._replayer.ask(partial(self._search, question), replays)

    def _repair(self, question: Question, *, may_leave_out: bool = False) -> None:
        """With `may_leave_out`, the pass is left out also where no replay can confirm that it fails."""
        if not self._is_ours() or self._is_shared():
            return
        answer = self._ask(question)
        drop = answer[0] if answer else _unexamined(self._way) if may_leave_out else None
        if drop is None:
            return
        if drop.rest and not self._redo(drop.rest, is_proven=False):
            (drop,) = self._ask(SampleSearch.proven) or [None]
            if not (drop and drop.rest and self._redo(drop.rest, is_proven=True)):
                drop = replace(drop, rest=None) if drop else _unexamined(self._way)
        self._drop = drop
        if drop.rest is None:
            self._leave_out()

    def _repair_together(self) -> None:
        """Each forward pass of a sharded model needs all ranks, so all run theirs again."""
        way, own = self._replayer.contained(way_to_redo, self._micro_batch, self._recording), list[Drop | None]()
        asked: list[Replays] = []

        def question(replays: Replays) -> bool:
            asked.append(replays)
            own[:] = self._search(SampleSearch.proven, replays)
            return own[0] is not None

        with buffers_kept(self._components):
            self._rewind()
            answers = self._replayer.together(question, lambda: {0: way} if way else {}, update_lands=False)
        if way is None or not any(replays.count for replays in asked):
            return
        # A replay has gathered the parameters anew, which the graph of the run's own pass may not survive.
        self._drop = None if None in answers.values() else own[0]
        self._rewind()
        self._free_graph()
        step = self._drop.rest if self._drop and self._drop.rest else way
        self._swap(Redo(self._components, self._replayer).forward(step, self.call, self._live.until_done))
        if self._is_left_out:
            self._leave_out()

    def _redo(self, rest: RecordedStep, *, is_proven: bool) -> bool:
        """Run the forward pass on the kept samples, and take its loss if that is healthy."""
        components, redo = self._components, Redo(self._components, self._replayer)
        # DDP waits for each parameter's gradient, and the loop may read that of any other leaf.
        is_averaged = components.ranks.size > 1
        awaited = [leaf for leaf in leaves_of(self._own_root) if is_averaged or not isinstance(leaf, nn.Parameter)]
        self._rewind()
        self._free_graph()
        with ignoring_failures():  # the step may need its batch at full size
            forward = redo.forward(rest, self.call, self._live.until_done, awaited)
            if (is_proven or is_finite(forward.loss)) and not components.buffers.beyond_repair():
                self._swap(forward)
                return True
        redo.cancel()
        return False

    def _free_graph(self) -> None:
        """The two passes' activations may not fit beside each other."""
        fill_retained_gradients(self._components)
        if self._freed is None and not (self._live.keeps_graph or self._components.zero):
            self._freed = leaves_of(self._own_root)
            release(self._own_root)

    def _swap(self, forward: Forward) -> None:
        copy_gradient_hooks(self._own_root, forward.root)
        self._forward, self._live.root = forward, forward.root

    def _leave_out(self) -> None:
        components, live = self._components, self._live
        if self._freed is not None and not components.parallel.sharded:
            live.root = Redo(components, self._replayer).stand_in(self._freed, self.call)
        else:
            live.until_done.enter_context(gradients_zeroed(components, live.root))
        live.until_done.callback(self._rewind)  # checkpointing runs the forward pass again


def _unexamined(whole: RecordedStep | None) -> Drop:
    return Drop(harm="a buffer is not finite", whole=whole)
