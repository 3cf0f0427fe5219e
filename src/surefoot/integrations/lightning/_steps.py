"""Calls `training_step` outside Lightning's loop, and says for which set-ups that cannot be done."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from surefoot._tensors.parallel import DataParallel
from surefoot.integrations._attributes import attributes_kept, ignore, wrap

# By name, since `pytorch_lightning` has classes of its own. The nearest base class decides.
_SUPPORTED = {"SingleDeviceStrategy", "DDPStrategy", "ModelParallelStrategy"}
_UNSUPPORTED = {
    "DeepSpeedStrategy": "DeepSpeed",
    "FSDPStrategy": "FSDP1 (FSDPStrategy)",
    "XLAStrategy": "XLA",
    "SingleDeviceXLAStrategy": "XLA",
}


def refuse_unsupported(trainer: Trainer) -> None:
    names = [kind.__name__ for kind in type(trainer.strategy).__mro__]
    known = next((name for name in names if name in _SUPPORTED or name in _UNSUPPORTED), names[0])
    if known not in _SUPPORTED:
        raise ValueError(
            f"surefoot cannot guard a run that uses {_UNSUPPORTED.get(known, known)}. "
            "It supports one device, DDP and FSDP2 (ModelParallelStrategy)."
        )
    if is_param_in_hook_signature(trainer.lightning_module.training_step, "dataloader_iter", explicit=True):
        raise ValueError(
            "surefoot cannot guard a training_step that takes dataloader_iter, since it never sees the batch. "
            "Write it as training_step(self, batch, batch_idx)."
        )


def run_training_step(module: LightningModule, batch: Any, batch_idx: int) -> Any:
    """Return the loss of `training_step`. Calling it directly, and not through DDP, waits for no other rank."""
    takes_index = is_param_in_hook_signature(module.training_step, "batch_idx", min_args=2)
    output: Any = module.training_step(batch, batch_idx) if takes_index else module.training_step(batch)
    return output.get("loss") if hasattr(output, "keys") else output


@contextmanager
def muted(trainer: Trainer) -> Iterator[None]:
    """Keep extra calls of `training_step` out of the loggers, the module's own tallies and DDP's reductions."""
    module = trainer.lightning_module
    with ExitStack() as stack:
        stack.enter_context(attributes_kept(module))
        stack.enter_context(DataParallel(trainer.model or module).isolated())
        stack.callback(setattr, trainer, "loggers", trainer.loggers)
        trainer.loggers = [DummyLogger() for _ in trainer.loggers]
        wrap(module, "log", ignore)  # undone with the other attributes
        yield
