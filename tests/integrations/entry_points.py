"""One training run, written for each way of using the guard, with and without it."""

import math
import random
from dataclasses import dataclass
from itertools import chain
from typing import Any, ClassVar

import lightning
import numpy as np
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from ignite.engine import Engine, Events
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader, SequentialSampler

import surefoot
from surefoot._tensors.layouts import local
from surefoot.integrations import huggingface as for_huggingface
from surefoot.integrations import lightning as for_lightning
from tests.devices import DEVICE
from tests.guard.rigs import Net, loss_fn, seed_everything, state_of

DTYPES = {None: None, "bf16": torch.bfloat16, "fp16": torch.float16}
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class Model(nn.Module):
    """Computes its own loss, which draws on all three random generators."""

    def __init__(self):
        super().__init__()
        self.net = Net()

    def forward(self, x, y, floor, level, weight, share):
        loss = loss_fn(self.net, {"x": x, "y": y, "floor": floor, "level": level, "weight": weight, "share": share})
        return {"loss": loss * (1 + 0.01 * (random.random() + np.random.normal()))}


class Repeatable(Model):
    """Draws no random numbers, which Lightning's checkpoints leave out and which break a compiled graph."""

    def forward(self, x, y, floor, level, **_):
        self.net.drop.eval()
        return {"loss": nn.functional.cross_entropy(self.net(x, floor, level)[0], y)}


def failing_at(update):
    """Return an optimizer that ruins a weight in that update, with no warning sign before it."""

    def make(parameters):
        optimizer, updates = torch.optim.AdamW(parameters, lr=0.01), iter(range(1000))

        def ruin(*_):
            if next(updates) == update:
                local(optimizer.param_groups[0]["params"][1]).data[0] = math.nan

        optimizer.register_step_post_hook(ruin)
        return optimizer

    make.update = update
    return make


def only_item(items):
    return dict(items[0])


def as_loader(batches):
    return DataLoader(batches, collate_fn=only_item)


@dataclass(kw_only=True)
class Run:
    """`guard` holds the guard's options, and None trains without one. "fp16" comes with a scaler."""

    guard: dict | None = None
    accumulate: int = 1
    clip: float | None = None
    precision: str | None = None
    scale: float = 64.0
    make_model: Any = Model
    make_optimizer: Any = lambda parameters: torch.optim.AdamW(parameters, lr=0.01)
    #: Called with the run, as soon after each `optimizer.step()` as the entry point lets a user in.
    after_update: Any = lambda run: None
    #: The names of the contract's settings that it is run with, if not all.
    settings: ClassVar = None
    #: Whether the first update that a scaler drops can be made again without its bad samples.
    redoes_overflow: ClassVar = True

    def __post_init__(self):
        seed_everything()
        self.model = self.make_model().to(DEVICE)
        self.optimizer = self.make_optimizer(list(self.model.parameters()))
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.99)
        self.scaler = None
        if self.precision == "fp16":
            self.scaler = torch.amp.GradScaler(DEVICE, init_scale=self.scale, growth_interval=3)
        self.options = None if self.guard is None else {"on_fault": "skip", "directory": None} | self.guard
        #: Whatever has the incidents.
        self.guarded = None

    @property
    def incidents(self):
        return [incident for incident in self.guarded.incidents if incident.kind != "spike"]

    def state(self):
        return state_of(self.model, self.optimizer, self.scheduler, self.scaler)

    def loss(self, model, batch):
        with torch.autocast(DEVICE, dtype=DTYPES[self.precision], enabled=bool(self.precision)):
            return model(**batch)["loss"]

    def make_guard(self, model, optimizer, scheduler):
        if self.options is not None:
            self.guarded = surefoot.Guard(model, optimizer, scheduler=scheduler, scaler=self.scaler, **self.options)
        return self.guarded


class WatchRun(Run):
    schedules_after_overflow = True

    def train(self, batches):
        guard, items = self.make_guard(self.model, self.optimizer, self.scheduler), enumerate(batches)
        for index, batch in guard.watch(items) if guard else items:
            loss = self.loss(self.model, batch)
            if guard:
                guard.observe(loss)
            self.backward(loss / self.accumulate)
            if (index + 1) % self.accumulate == 0:
                self.update()
        return self

    def backward(self, loss):
        (self.scaler.scale(loss) if self.scaler else loss).backward()

    def update(self):
        scaler = self.scaler or torch.amp.GradScaler(DEVICE, enabled=False)
        if self.clip:
            scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), self.clip)
        scaler.step(self.optimizer)
        self.after_update(self)
        scale = scaler.get_scale()
        scaler.update()
        self.optimizer.zero_grad()
        if self.schedules_after_overflow or scaler.get_scale() >= scale:
            self.scheduler.step()


class StepRun(WatchRun):
    settings = ("plain", "clipped", "bf16", "fp16")  # `step` is always one whole step
    schedules_after_overflow = False

    def train(self, batches):
        self.make_guard(self.model, self.optimizer, self.scheduler)
        for batch in batches:
            self.step(batch)
            self.after_update(self)
        return self

    def step(self, batch):
        if self.guarded:
            return self.guarded.step(batch, self.loss, max_grad_norm=self.clip)
        self.backward(self.loss(self.model, batch))
        return self.update()


class IgniteRun(StepRun):
    def train(self, batches):
        self.make_guard(self.model, self.optimizer, self.scheduler)
        engine = Engine(lambda _, batch: self.step(batch))
        engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: self.after_update(self))
        engine.run(batches)
        return self


class TrainerRun(Run):
    def train(self, batches):
        @surefoot.callbacks.on_step_training
        def after_update(state):
            if (state.batch_index + 1) % self.accumulate == 0:
                self.after_update(self)

        self.guarded = surefoot.Trainer(
            self.model,
            self.optimizer,
            lambda output, _: output["loss"],
            callbacks=[after_update],
            scheduler=self.scheduler,
            autocast=DTYPES[self.precision],
            scaler=self.scaler,
            accumulate=self.accumulate,
            clip_norm=self.clip,
            progress=False,
            **{"guard": False} if self.options is None else self.options,
        )
        self.guarded.fit(batches)
        return self


def forget_accelerate():
    """Accelerate keeps its settings in global objects."""
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def use_fp16(accelerator, scaler):
    """Do on the CPU what Accelerate does for "fp16" on a GPU only."""
    accelerator.state._mixed_precision, accelerator.native_amp, accelerator.scaler = "fp16", True, scaler


class AccelerateRun(Run):
    def train(self, batches, epochs=1):
        forget_accelerate()
        precision = "bf16" if self.precision == "bf16" else "no"
        accelerator = Accelerator(
            cpu=DEVICE == "cpu", gradient_accumulation_steps=self.accumulate, mixed_precision=precision
        )
        self.accelerator = accelerator
        if self.scaler:
            use_fp16(accelerator, self.scaler)
        parts = accelerator.prepare(self.model, self.optimizer, self.scheduler, as_loader(batches))
        model, optimizer, scheduler, loader = parts
        guard = self.make_guard(model, optimizer, scheduler)
        for batch in chain.from_iterable(guard.watch(loader) if guard else loader for _ in range(epochs)):
            with accelerator.accumulate(model):
                loss = model(**batch)["loss"]
                if guard:
                    guard.observe(loss)
                accelerator.backward(loss)
                if self.clip and accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), self.clip)
                optimizer.step()
                if accelerator.sync_gradients and not (guard and guard.replaying):
                    self.after_update(self)
                scheduler.step()
                optimizer.zero_grad()
        return self


class Module(lightning.LightningModule):
    def __init__(self, run):
        super().__init__()
        self.run, self.model = run, run.model

    def training_step(self, batch, batch_idx):
        return self.model(**batch)["loss"]

    def optimizer_step(self, *args, **kwargs):
        super().optimizer_step(*args, **kwargs)
        self.run.after_update(self.run)

    def configure_optimizers(self):
        return [self.run.optimizer], [{"scheduler": self.run.scheduler, "interval": "step"}]


class LightningRun(Run):
    module_class = Module

    def build(self, callbacks=(), **settings):
        if self.options is not None:
            self.guarded = for_lightning.GuardCallback(**self.options)
        if self.precision:
            name = "16-mixed" if self.scaler else "bf16-mixed"
            settings["plugins"] = [MixedPrecision(name, DEVICE, self.scaler)]
        self.module = self.module_class(self)
        if self.module.automatic_optimization:
            settings = {"accumulate_grad_batches": self.accumulate, "gradient_clip_val": self.clip} | settings
        callbacks = [*callbacks, *filter(None, [self.guarded])]
        defaults = QUIET | {"accelerator": DEVICE, "devices": 1, "max_epochs": 1, "num_sanity_val_steps": 0}
        self.trainer = lightning.Trainer(callbacks=callbacks, **defaults | settings)
        return self

    def train(self, batches, callbacks=(), **settings):
        self.build(callbacks, **settings).trainer.fit(self.module, as_loader(batches))
        return self


class ManualModule(Module):
    def __init__(self, run):
        super().__init__(run)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        run, optimizer = self.run, self.optimizers()
        self.manual_backward(self.model(**batch)["loss"] / run.accumulate)
        if (batch_idx + 1) % run.accumulate == 0:
            optimizer.step()
            if not (run.guarded and run.guarded.guard.replaying):
                run.after_update(run)
            optimizer.zero_grad()
            self.lr_schedulers().step()

    def on_before_optimizer_step(self, optimizer):
        if self.run.clip:
            self.clip_gradients(optimizer, self.run.clip)

    def configure_optimizers(self):
        return [self.run.optimizer], [self.run.scheduler]


class ManualLightningRun(LightningRun):
    module_class = ManualModule


class AfterUpdate(transformers.TrainerCallback):
    def __init__(self, run):
        self.run = run

    def on_optimizer_step(self, *args, **kwargs):
        self.run.after_update(self.run)


def training_arguments(**settings):
    quiet = {"output_dir": "output", "use_cpu": DEVICE == "cpu", "disable_tqdm": True, "report_to": "none"}
    plain = {"num_train_epochs": 1, "remove_unused_columns": False, "save_strategy": "no"}
    arguments = transformers.TrainingArguments(**quiet | plain | settings)
    if arguments.n_gpu > 1:  # it would spread the batches over them
        arguments._n_gpu = 1
    return arguments


def in_order(trainer):
    """Turn shuffling off, for which transformers 4 has no setting."""
    trainer._get_train_sampler = lambda *_: SequentialSampler(trainer.train_dataset)
    return trainer


class HuggingFaceRun(Run):
    def build(self, batches, callbacks=(), trainer_class=transformers.Trainer, **settings):
        forget_accelerate()
        if self.options is not None:
            self.guarded = for_huggingface.GuardCallback(**self.options)
        arguments = training_arguments(
            per_device_train_batch_size=1,
            per_device_eval_batch_size=1,
            gradient_accumulation_steps=self.accumulate,
            max_grad_norm=self.clip or 0,
            bf16=self.precision == "bf16",
            label_names=["y"],
            **settings,
        )
        self.trainer = trainer_class(
            self.model,
            arguments,
            data_collator=only_item,
            train_dataset=batches,
            eval_dataset=batches[:1],
            optimizers=(self.optimizer, self.scheduler),
            callbacks=[AfterUpdate(self), *callbacks, *filter(None, [self.guarded])],
        )
        in_order(self.trainer)
        if self.scaler:
            use_fp16(self.trainer.accelerator, self.scaler)
        return self

    def train(self, batches, callbacks=(), **settings):
        self.output = self.build(batches, callbacks, **settings).trainer.train()
        return self


ENTRY_POINTS = {
    "watch": WatchRun,
    "step": StepRun,
    "trainer": TrainerRun,
    "lightning": LightningRun,
    "lightning-manual": ManualLightningRun,
    "huggingface": HuggingFaceRun,
    "accelerate": AccelerateRun,
    "ignite": IgniteRun,
}
