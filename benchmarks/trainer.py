"""The guarded Trainer against other training loops, on a model so small that the loop's own cost shows."""

import contextlib
import io
import logging
import warnings

import lightning
import torch
import torchbearer
from ignite.engine import create_supervised_trainer
from ignite.handlers import ProgressBar
from ignite.metrics import RunningAverage
from torch.nn import functional as F

from benchmarks.timing import print_ratios, take_turns
from benchmarks.workloads import mlp
from surefoot import Trainer

STEPS = 300


def plain(workload, data, progress):
    for _ in data:
        workload.step()


def ours(workload, data, progress, **options):
    Trainer(workload.model, workload.optimizer, F.cross_entropy, progress=progress, **options).fit(data)


def ours_unguarded(workload, data, progress):
    ours(workload, data, progress, guard=False)


def with_torchbearer(workload, data, progress):
    trial = torchbearer.Trial(workload.model, workload.optimizer, F.cross_entropy, ["loss"], verbose=2 * progress)
    trial.with_train_generator(data).run()


def with_ignite(workload, data, progress):
    engine = create_supervised_trainer(workload.model, workload.optimizer, F.cross_entropy)
    RunningAverage(output_transform=lambda loss: loss).attach(engine, "loss")
    if progress:
        ProgressBar().attach(engine, ["loss"])
    engine.run(data)


def with_bare_ignite(workload, data, progress):
    create_supervised_trainer(workload.model, workload.optimizer, F.cross_entropy).run(data)


class Module(lightning.LightningModule):
    def __init__(self, workload):
        super().__init__()
        self.model, self.workload = workload.model, workload

    def training_step(self, batch):
        loss = self.workload.loss_fn(self.model, batch)
        self.log("loss", loss, prog_bar=True, logger=False)
        return loss

    def configure_optimizers(self):
        return self.workload.optimizer


def with_lightning(workload, data, progress):
    lean = {"logger": False, "enable_checkpointing": False, "enable_model_summary": False}
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", enable_progress_bar=progress, **lean)
    trainer.fit(Module(workload), torch.utils.data.DataLoader(data, batch_size=None, collate_fn=tuple))


RIVALS = {
    "plain loop": plain,
    "surefoot, guard on": ours,
    "surefoot, guard off": ours_unguarded,
    "torchbearer": with_torchbearer,
    "Ignite": with_ignite,
    "Ignite, no metric or bar": with_bare_ignite,
    "Lightning": with_lightning,
}


def epoch(run, progress):
    """Return a function that trains a new model for one epoch, set-up included."""

    def train():
        workload = mlp()
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            run(workload, [workload.batch] * STEPS, progress)

    return train


def main():
    torch.set_num_threads(1)
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        for progress in (False, True):
            seconds = take_turns({name: epoch(run, progress) for name, run in RIVALS.items()}, rounds=9)
            title = f"{STEPS} steps of the small MLP with a running loss, progress {'on' if progress else 'off'}"
            print_ratios(title, seconds, against="surefoot, guard on")


if __name__ == "__main__":
    main()
