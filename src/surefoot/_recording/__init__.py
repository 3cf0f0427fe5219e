"""Records the training step of any loop, so that it can be replayed as a `loss_fn(model, inputs)`."""

from surefoot._recording.handlers import is_handled, tests_loss_before_update
from surefoot._recording.recorder import recorder
from surefoot._recording.recording import Recording
from surefoot._recording.thread import Listener

__all__ = ["Listener", "Recording", "is_handled", "recorder", "tests_loss_before_update"]
