"""A listener that keeps what it is told, and one step of a plain loop under it."""

from contextlib import contextmanager

import surefoot
from surefoot._recording import recorder


class Notes:
    calls_its_model = False

    def __init__(self, *, skips=False):
        self.skips, self.modules, self.outputs, self.invalid, self.errors = skips, [], [], [], []

    def module_called(self, module):
        self.modules.append(module)

    def module_evaluated(self, module, args, kwargs, output):
        self.outputs.append(output)

    def invalid_argument(self, error, recording):
        self.invalid.append((error, recording))
        return self.skips

    def raised(self, error, recording):
        self.errors.append((error, recording))


@contextmanager
def listening(**options):
    notes = Notes(**options)
    subscription = recorder.subscribe(notes)
    try:
        yield notes
    finally:
        subscription.remove()


def record(step, batch=None):
    """Return the value that `step()` computes, and its recording."""
    with listening():
        recorder.restart(batch)
        value = step()
        return value, recorder.capture(value)


def replay(recording, model=None):
    recording.rng_state.restore()
    return recording.loss_fn(model, recording.inputs)


def diagnose(model, recording, optimizer=None):
    recording.rng_state.restore()
    return surefoot.diagnose(model, recording.inputs, recording.loss_fn, optimizer=optimizer)


def end_backward_pass():
    with recorder.paused() as thread:
        thread.backward_ended()
