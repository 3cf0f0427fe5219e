"""The guard and the gradient check as callbacks for Lightning and for the Hugging Face Trainer."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

from surefoot._extras import load as _load

if _TYPE_CHECKING:
    from surefoot.integrations import huggingface as huggingface
    from surefoot.integrations import lightning as lightning
else:
    # Each loads on first use, since it needs its own extra.
    def __getattr__(name: str) -> object:
        if name not in ("huggingface", "lightning"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return _load(f"{__name__}.{name}")
