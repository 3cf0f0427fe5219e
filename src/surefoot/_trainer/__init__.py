"""A short, guarded training loop with torchbearer's hooks."""

from surefoot._trainer.trainer import Trainer

__all__ = ["Trainer"]
