"""What the adapters for Keras and fastai take from the session."""

import sys
import weakref

from surefoot._auto.discovery import _RL_PACKAGES
from surefoot._auto.session import Session
from surefoot._auto.sweeps import leave_script_running
from surefoot.integrations._attachment import Attachment
from surefoot.integrations._faces import BatchwiseRun


def attachment_for(session: Session, *, loss_may_rise: bool) -> Attachment:
    loss_may_rise |= any(name in sys.modules for name in _RL_PACKAGES)
    return Attachment({"extra_state": (), "on_divergence": "ignore" if loss_may_rise else "warn"} | session.options)


def keep_in_session(session: Session, run: BatchwiseRun) -> None:
    """Have a run leave its script running, and end with the session."""
    leave_script_running(run.controller)
    close = weakref.WeakMethod(run.close)
    session.on_close(lambda: (method := close()) and method())
