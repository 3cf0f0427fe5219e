"""What the callbacks add to a step of Lightning's Trainer and of the Hugging Face Trainer."""

import contextlib
import io
import logging
import statistics
import tempfile
import time
import warnings
from itertools import pairwise

import lightning
import torch
import transformers
from lightning.pytorch.callbacks import LambdaCallback

from benchmarks.timing import print_ratios
from benchmarks.workloads import gpt2, host_bound_gpt2
from surefoot.integrations import huggingface as for_huggingface
from surefoot.integrations import lightning as for_lightning

WARM_UP_STEPS = 3
RIVALS = {"no callback": None, "GuardCallback": {}, "GuardCallback, record=False": {"record": False}}


class Module(lightning.LightningModule):
    def __init__(self, workload):
        super().__init__()
        self.model, self.workload = workload.model, workload

    def training_step(self, batch):
        loss = self.workload.loss_fn(self.model, batch)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return self.workload.optimizer


def with_lightning(workload, steps, options, tick):
    callbacks = [LambdaCallback(on_train_batch_end=tick)]
    callbacks += [] if options is None else [for_lightning.GuardCallback(directory=None, **options)]
    lean = dict.fromkeys(("logger", "enable_checkpointing", "enable_model_summary", "enable_progress_bar"), False)
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", gradient_clip_val=1.0, callbacks=callbacks, **lean)
    trainer.fit(Module(workload), torch.utils.data.DataLoader([workload.batch] * steps, batch_size=None))


def with_huggingface(workload, steps, options, tick):
    callbacks = [transformers.TrainerCallback()]
    callbacks[0].on_step_end = tick
    callbacks += [] if options is None else [for_huggingface.GuardCallback(directory=None, **options)]
    data = [{"input_ids": row, "labels": row} for row in workload.batch] * steps
    lean = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_strategy": "no", "num_train_epochs": 1}
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(folder, per_device_train_batch_size=len(workload.batch), **lean)
        parts = {"train_dataset": data, "optimizers": (workload.optimizer, None), "callbacks": callbacks}
        transformers.Trainer(workload.model, arguments, **parts).train()


def seconds_per_step(train, workload, steps, options):
    """Return the mean over one run, without its set-up and its first steps."""
    ends = []
    with contextlib.redirect_stdout(io.StringIO()):
        train(workload, WARM_UP_STEPS + steps, options, lambda *_, **__: ends.append(time.perf_counter()))
    return statistics.mean(later - earlier for earlier, later in pairwise(ends[WARM_UP_STEPS - 1 :]))


def compare(title, train, build, *, steps, rounds):
    """A guard's hooks are global, so the rivals take turns run by run and not step by step."""
    names, seconds = list(RIVALS), {name: [] for name in RIVALS}
    for round_ in range(rounds):
        first = round_ % len(names)
        for name in names[first:] + names[:first]:
            seconds[name].append(seconds_per_step(train, build(), steps, RIVALS[name]))
    print_ratios(title, seconds, against="no callback")


def main():
    torch.set_num_threads(1)
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    for framework, train in (("Lightning", with_lightning), ("the Hugging Face Trainer", with_huggingface)):
        compare(f"A step of the reference GPT-2 under {framework}", train, gpt2, steps=6, rounds=6)
        compare(f"A step of the host-bound GPT-2 under {framework}", train, host_bound_gpt2, steps=60, rounds=9)


if __name__ == "__main__":
    main()
