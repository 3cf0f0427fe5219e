"""Sends the guard's numbers and the text of its incidents to Lightning's loggers."""

import logging
from typing import Any

import torch
from lightning.pytorch import Trainer

_KEY = "surefoot/incidents"


def log(trainer: Trainer, metrics: dict[str, float], text: str, step: int, *, saves: bool) -> None:
    """Log at once. `self.log` would wait for a logging step, which a run that stops never reaches.

    Lightning has its loggers write their files only when the module has logged something. `saves` does it for it.
    """
    trainer.callback_metrics.update({name: torch.tensor(float(value)) for name, value in metrics.items()})
    for logger in trainer.loggers:
        logger.log_metrics(dict(metrics), step=step)
        if text and trainer.is_global_zero:
            try:
                _log_text(logger, text, step)
            except Exception as error:
                logging.getLogger("surefoot").warning("%s did not take the incident's text: %r", logger, error)
        if saves:
            logger.save()


def _log_text(logger: Any, text: str, step: int) -> None:
    """Lightning's loggers share no method for text."""
    names = {kind.__name__ for kind in type(logger).__mro__}
    if "TensorBoardLogger" in names:
        logger.experiment.add_text(_KEY, text, step)
    elif "WandbLogger" in names:
        logger.log_text(_KEY, columns=["text"], data=[[text]], step=step)
    elif "MLFlowLogger" in names:
        logger.experiment.log_text(logger.run_id, text, f"{_KEY}/step-{step}.txt")
