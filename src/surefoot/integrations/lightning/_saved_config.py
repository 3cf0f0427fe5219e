"""Keeps the `notify` URLs, which are secrets, out of the config.yaml that LightningCLI saves."""

from argparse import Namespace
from typing import Any

from lightning.pytorch import Trainer


def hide_notify(trainer: Trainer, urls: object) -> None:
    """Call it in `setup`. The CLI adds the callback that saves the file last, so its `setup` comes later."""
    for callback in trainer.callbacks if urls else ():  # type: ignore[attr-defined]
        if any(kind.__name__ == "SaveConfigCallback" for kind in type(callback).__mro__):
            callback.config = _without(urls, callback.config)


def _without(urls: object, config: Any) -> Any:
    """Return a copy, since the CLI builds its next trainer from the original."""
    if isinstance(config, Namespace):
        copy = type(config)()
        vars(copy).update(_without(urls, vars(config)))
        return copy
    if isinstance(config, dict):
        return {
            key: None if key == "notify" and value == urls else _without(urls, value) for key, value in config.items()
        }
    return [_without(urls, each) for each in config] if isinstance(config, list) else config
