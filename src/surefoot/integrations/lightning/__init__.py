"""Callbacks for Lightning's Trainer, under the name `lightning` or `pytorch_lightning`."""

from surefoot._extras import needs_extra as _needs_extra
from surefoot.integrations.lightning._imports import keeping_messages as _keeping_messages

with _keeping_messages(), _needs_extra("lightning"):
    from surefoot.integrations.lightning._check_gradients import CheckGradients
    from surefoot.integrations.lightning._guard_callback import GuardCallback

__all__ = ["CheckGradients", "GuardCallback"]
