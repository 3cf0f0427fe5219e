"""What the adapters for Keras and fastai take from the session."""

import weakref

from surefoot._auto.divergence import divergence_default
from surefoot._auto.session import Session
from surefoot._auto.sweeps import leave_script_running
from surefoot.integrations._attachment import Attachment
from surefoot.integrations._faces import BatchwiseRun


def attachment_for(session: Session, *, loss_may_rise: bool) -> Attachment:
    return Attachment({"extra_state": (), **divergence_default(loss_may_rise=loss_may_rise), **session.options})


def keep_in_session(session: Session, run: BatchwiseRun) -> None:
    """Have a run leave its script running, and end with the session."""
    leave_script_running(run.controller)
    close = weakref.WeakMethod(run.close)
    session.on_close(lambda: (method := close()) and method())
