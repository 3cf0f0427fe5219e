"""Callbacks for the Hugging Face Trainer."""

from surefoot._extras import needs_extra as _needs_extra

with _needs_extra("huggingface"):
    from surefoot.integrations.huggingface._check_gradients import CheckGradients
    from surefoot.integrations.huggingface._guard_callback import GuardCallback

__all__ = ["CheckGradients", "GuardCallback"]
