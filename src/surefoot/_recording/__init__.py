"""Records the training step of any loop, so that it can be replayed as a `loss_fn(model, inputs)`."""

from surefoot._recording.handlers import is_handled
from surefoot._recording.loop_exits import Loop
from surefoot._recording.loss_tests import updates_whatever_the_loss
from surefoot._recording.recorder import recorder
from surefoot._recording.recording import Recording
from surefoot._recording.thread import Listener

__all__ = ["Listener", "Loop", "Recording", "is_handled", "recorder", "updates_whatever_the_loss"]
