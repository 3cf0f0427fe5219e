"""The gradient check as a callback of the Hugging Face Trainer."""

from collections.abc import Callable
from typing import Any

from accelerate.utils import send_to_device
from transformers import TrainerCallback

from surefoot._compat.huggingface import prepared_inputs
from surefoot._patching import wrap
from surefoot._state.rng import RNGState
from surefoot.integrations._checks import BatchChecks
from surefoot.integrations.huggingface._trainer import calling_trainer, muted, training_loss


class CheckGradients(BatchChecks, TrainerCallback):
    """Runs `check_gradients` on one batch at the end of each phase in `modes`, and leaves the run as it was.

    `modes` are "train" (an epoch's last batch), "validation" (the first of `evaluate`) and "test" (the first
    of `predict`, if it has labels); none given means all. The loss is that of `compute_loss`, or
    `loss_fn(model, batch)`. The other options are those of `check_gradients`. `reports` lists each check's
    mode and report.
    """

    _unwrap: Callable[[], None] | None = None

    def on_epoch_begin(self, *args: Any, **kwargs: Any) -> None:
        self._stop_keeping()  # after an epoch that raised
        self._unwrap = wrap(calling_trainer(self), "get_batch_samples", self._get_batch_samples)

    def on_epoch_end(self, *args: Any, **kwargs: Any) -> None:
        self._stop_keeping()
        self._check_phase("train")

    def on_evaluate(self, *args: Any, eval_dataloader: Any = None, **kwargs: Any) -> None:
        self._check_first_batch("validation", eval_dataloader)

    def on_predict(self, args: Any, state: Any, control: Any, metrics: Any, **kwargs: Any) -> None:
        if self.loss_fn or any(name.endswith("_loss") for name in metrics):
            self._check_first_batch("test", kwargs["eval_dataloader"])

    def _get_batch_samples(self, fetch: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        batches, num_items_in_batch = fetch(*args, **kwargs)
        if batches:
            self._keep("train", batches[-1])
        return batches, num_items_in_batch

    def _stop_keeping(self) -> None:
        unwrap, self._unwrap = self._unwrap, None
        if unwrap:
            unwrap()

    def _check_first_batch(self, mode: str, loader: Any) -> None:
        if mode not in self.modes or loader is None:
            return
        rng_state = RNGState.capture()  # starting a loader draws a seed
        # Accelerate's own loader would stay marked as the active one if it were left half read.
        batch = next(iter(getattr(loader, "base_dataloader", loader)), None)
        rng_state.restore()
        if batch is not None:
            self._keep(mode, send_to_device(batch, calling_trainer(self).args.device))
            self._check_phase(mode)

    def _check_phase(self, mode: str) -> None:
        if mode in self._batches:
            trainer = calling_trainer(self)
            with muted(trainer):
                self._check_kept(
                    mode,
                    trainer.model,
                    lambda model, batch: training_loss(trainer, model, prepared_inputs(trainer, batch)),
                )
