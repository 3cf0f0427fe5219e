"""Guards a program that has no guard of its own. Importing this package does not import torch."""

from surefoot._auto.session import auto

__all__ = ["auto"]
