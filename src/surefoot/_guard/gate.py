"""Judges a window before and after each update, and keeps what is needed to take the step back."""

from dataclasses import replace

from torch.optim import LBFGS, Optimizer

from surefoot._guard.early_scan import EarlyScan
from surefoot._guard.evidence import Inspector
from surefoot._guard.findings import Examiner
from surefoot._guard.options import Options
from surefoot._guard.risk import Risk
from surefoot._guard.run import Run
from surefoot._guard.undo import Undo
from surefoot._guard.window import Fault, Window
from surefoot._records import Reading
from surefoot._tensors.scan import has_nan


class Gate:
    """Sets `window.fault` when a step must not stand."""

    def __init__(self, run: Run, options: Options, undo: Undo, early_scan: EarlyScan) -> None:
        self._run, self._undo, self._early_scan = run, undo, early_scan
        self._inspector = Inspector(run, early_scan)
        self._examiner = Examiner(run, options, self._inspector)
        #: The risk of the update that is under way; None if there is none, or a scaler is dropping it.
        self._risk: Risk | None = None
        #: Whether one update lands before the next one's loss is known, as in a GAN, so that it needs a copy.
        #: With several optimizers that is assumed until a step has shown otherwise.
        self._interleaved: bool | None = None if len(run.optimizers) > 1 else False

    def note_micro_batch(self, window: Window) -> None:
        """Note how an item without an update has left things, so that a later fault can be traced to it."""
        item = window.items[-1]
        item.buffers = self._run.buffers.suspicion()
        self._early_scan.note_micro_batch(item)
        window.shed_batches()

    def prepare(self, optimizer: Optimizer) -> None:
        if isinstance(optimizer, LBFGS):  # it moves the parameters between evaluations, any of which may fail
            self._undo.save_update(optimizer)

    def judge(self, window: Window, step: int, optimizer: Optimizer | None = None, overflow: bool = False) -> None:
        """Judge a window before this optimizer's update or, given none, on its losses and buffers alone."""
        again = optimizer in window.reached
        if optimizer and not again:
            window.reached.append(optimizer)
        if window.fault:
            return
        if optimizer and window.updated and (window.unjudged or again):
            self._interleaved = True
        window.unjudged = False
        evidence = self._inspector.before_update(window, step, optimizer, overflow)
        self._note_reading(window, optimizer, evidence.reading)
        self._risk = evidence.risk if optimizer and not evidence.overflow else None
        if fault := self._examiner.before_update(window, optimizer, evidence):
            if optimizer and again:  # it comes from weights that a replay, which withholds updates, never sees
                fault.replayable = False
                if fault.damaged and self._undo.covers(optimizer):
                    fault = self._examiner.after_update(window, optimizer) or fault
                    fault.damaged = fault.replayable = False
            self._reject(window, fault)
        elif optimizer and self._risk is not None:
            if self._interleaved is not False:
                self._undo.save_update(optimizer)
            elif self._risk is Risk.HIGH:
                self._undo.save_update(optimizer, "cpu")

    def check_update(self, window: Window, optimizer: Optimizer) -> None:
        """Look at what an update that went ahead has done."""
        if window.fault or self._risk is None:
            return
        suspicious = self._risk is not Risk.NONE and self._inspector.after_update(optimizer)
        if suspicious and (fault := self._examiner.after_update(window, optimizer)):
            fault.damaged = not self._undo.covers(optimizer)
            self._reject(window, fault)
            return
        self._inspector.vouch_for(optimizer)
        if optimizer not in window.updated:
            window.updated.append(optimizer)
        if self._interleaved is None and len(window.updated) == len(self._run.optimizers):
            self._interleaved = False

    def check_other_parameters(self, fault: Fault) -> None:
        """Find damage by an optimizer that the guard was not given, and so could not hold back."""
        if fault.damaged or self._run.ranks.size > 1:
            return
        guarded = set(map(id, self._run.parameters()))
        for name, parameter in self._run.model.named_parameters():
            if parameter.requires_grad and id(parameter) not in guarded and has_nan(parameter):
                hint = f"{name} now holds NaN, and none of the guard's optimizers trains it. Pass them all, as a list."
                fault.diagnosis, fault.damaged = replace(fault.diagnosis, tensor=name, hint=hint), True
                return

    def _reject(self, window: Window, fault: Fault) -> None:
        fault.applied = not all(map(self._undo.covers, window.updated))
        window.fault = fault

    def _note_reading(self, window: Window, optimizer: Optimizer | None, reading: Reading) -> None:
        """Keep the latest loss, with the gradient norm and rate of the first optimizer if that one stepped."""
        earlier = window.reading
        if earlier and earlier.lr is not None and optimizer is not self._run.optimizers[0]:
            reading = earlier._replace(loss=reading.loss)
        window.reading = reading
