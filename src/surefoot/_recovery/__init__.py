"""Snapshots, rollback, and the lower learning rate that follows one."""

from surefoot._recovery.lr_backoff import LRBackoff
from surefoot._recovery.rollback import Recovery, RollbackPlan
from surefoot._recovery.strategy import RollbackReason

__all__ = ["LRBackoff", "Recovery", "RollbackPlan", "RollbackReason"]
