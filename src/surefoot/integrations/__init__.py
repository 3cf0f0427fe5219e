"""The guard and the gradient check as callbacks for Lightning and for the Hugging Face Trainer."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

if _TYPE_CHECKING:
    from surefoot.integrations import huggingface as huggingface
    from surefoot.integrations import lightning as lightning
else:
    # Each loads on first use, since it needs its own extra.
    def __getattr__(name: str) -> object:
        if name not in ("huggingface", "lightning"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return _import_module(f"{__name__}.{name}")
