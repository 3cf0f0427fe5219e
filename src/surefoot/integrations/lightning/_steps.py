"""Calls a module's steps outside Lightning's loop, and says for which set-ups that cannot be done."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from surefoot._distributed.parallel import SUPPORTED, DataParallel
from surefoot._patching import ignore, wrap
from surefoot._replay.objects import objects_kept

# By name, since `pytorch_lightning` has classes of its own. The nearest base class decides.
_SUPPORTED = {"SingleDeviceStrategy", "DDPStrategy", "ModelParallelStrategy", "FSDPStrategy", "DeepSpeedStrategy"}
_UNSUPPORTED = {
    "XLAStrategy": "XLA",
    "SingleDeviceXLAStrategy": "XLA",
}


def refuse_unsupported(trainer: Trainer) -> None:
    names = [kind.__name__ for kind in type(trainer.strategy).__mro__]
    known = next((name for name in names if name in _SUPPORTED or name in _UNSUPPORTED), names[0])
    if known not in _SUPPORTED:
        raise ValueError(
            f"surefoot cannot guard a run that uses {_UNSUPPORTED.get(known, known)}. It supports {SUPPORTED}."
        )
    if is_param_in_hook_signature(trainer.lightning_module.training_step, "dataloader_iter", explicit=True):
        raise ValueError(
            "surefoot cannot guard a training_step that takes dataloader_iter, since it never sees the batch. "
            "Write it as training_step(self, batch, batch_idx)."
        )


def run_training_step(module: LightningModule, batch: Any, batch_idx: int) -> Any:
    """Return the loss of `training_step`. Calling it directly, and not through DDP, waits for no other rank."""
    takes_index = is_param_in_hook_signature(module.training_step, "batch_idx", min_args=2)
    trainer = module.trainer
    # FSDP1 and DeepSpeed gather the outermost parameters in a wrapper, which only the strategy calls.
    caller = trainer.strategy if DataParallel(trainer.model or module).sharding.is_flat else module
    return loss_in(caller.training_step(batch, batch_idx) if takes_index else caller.training_step(batch))


def run_manual_step(module: LightningModule, batch: Any, batch_idx: int) -> Any:
    """Return the sum of what `training_step` gives to `manual_backward`, and update nothing."""
    losses: list[Any] = []
    trainer, proxies = module.trainer, module.optimizers()
    with ExitStack() as stack:
        stack.callback(wrap(module, "manual_backward", lambda _, loss, *args, **kwargs: losses.append(loss)))
        for optimizer in (*trainer.optimizers, *(proxies if isinstance(proxies, list) else [proxies])):
            stack.callback(wrap(optimizer, "step", lambda _, closure=None, **kwargs: closure and closure()))
        for config in trainer.lr_scheduler_configs:
            stack.callback(wrap(config.scheduler, "step", ignore))
        run_training_step(module, batch, batch_idx)
    return sum(losses)


def run_validation_step(module: LightningModule, batch: Any, *indices: int) -> Any:
    takes = sum(is_param_in_hook_signature(module.validation_step, "*", min_args=count) for count in (2, 3))
    return loss_in(module.validation_step(batch, *indices[:takes]))


def loss_in(output: Any) -> Any:
    return output.get("loss") if hasattr(output, "keys") else output


@contextmanager
def muted(trainer: Trainer) -> Iterator[dict[str, Any]]:
    """Keep extra calls of a step out of the loggers and the module's own tallies. Yield what they would log."""
    logged: dict[str, Any] = {}
    module = trainer.lightning_module
    with ExitStack() as stack:
        stack.enter_context(objects_kept([module]))
        stack.callback(setattr, trainer, "loggers", trainer.loggers)
        trainer.loggers = [DummyLogger() for _ in trainer.loggers]
        # This is undone with the other attributes.
        wrap(module, "log", lambda _, name, value, *args, **kwargs: logged.update({name: value}))
        yield logged
