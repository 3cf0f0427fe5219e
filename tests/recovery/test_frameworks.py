"""A rollback under Lightning and Hugging Face, whose own step counts go on."""

import math

import lightning.pytorch as L
import pytest
import pytorch_lightning
import torch
import transformers
from torch.utils.data import DataLoader

from surefoot.integrations import huggingface, lightning
from tests.recovery.runs import ROLLBACK, loss_fn, mlp

OPTIONS = ROLLBACK | {"on_divergence": "ignore", "directory": None, "replays": 0}


class Steps:
    """From step 25 to step 35 its output is off by 100. Then it gets a NaN, and goes back to step 20."""

    def __init__(self):
        super().__init__()
        self.net, self.batches = mlp(), 0

    def on_train_batch_start(self, batch, index):
        if self.batches in (25, 35):
            self.net[2].bias.data.add_(100 if self.batches == 25 else math.nan)
        self.batches += 1

    def training_step(self, x):
        return loss_fn(self.net, x)

    def validation_step(self, x):
        self.log("level", 100.0 if self.net[2].bias > 50 else 1.0 if self.batches in (40, 45) else 1 / self.batches)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def fit(callback, package=L, **settings):
    class Module(Steps, package.LightningModule):
        pass

    module, guard = Module(), lightning.GuardCallback(**OPTIONS)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = package.Trainer(
        accelerator="cpu", callbacks=[guard, callback], max_epochs=10, num_sanity_val_steps=0, **quiet, **settings
    )
    trainer.fit(module, *(DataLoader(torch.randn(rows, 4), batch_size=8) for rows in (40, 8)))
    assert [incident.restored_step for incident in guard.incidents if incident.action == "rollback"] == [20]
    return module


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("EMAWeightAveraging", {"decay": 0.9}),
        ("StochasticWeightAveraging", {"swa_lrs": 0.01, "swa_epoch_start": 2}),
    ],
)
def test_lightnings_averaged_model_forgets_the_steps_that_were_rolled_back(name, arguments):
    if not hasattr(L.callbacks, name):
        pytest.skip("this Lightning is older")
    assert fit(getattr(L.callbacks, name)(**arguments), limit_val_batches=0).net[2].bias.abs() < 1


@pytest.mark.parametrize("package", [L, pytorch_lightning])
def test_lightnings_early_stopping_gets_its_patience_back(package):
    assert fit(package.callbacks.EarlyStopping("level", patience=3), package).batches == 50


class Regressor(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, x, labels):
        return {"loss": (self.net(x) - labels).square().mean()}


class Damage(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, model, **kwargs):
        if state.global_step in (25, 35):
            model.net[2].bias.data.add_(100 if state.global_step == 25 else math.nan)


def test_hugging_faces_schedule_ends_decayed_and_its_early_stopping_gets_its_patience_back():
    rows = [{"x": x, "labels": x.sum(0, keepdim=True)} for x in torch.randn(64, 4)]
    stopping, guard = transformers.EarlyStoppingCallback(99), huggingface.GuardCallback(**OPTIONS)
    counts = {}

    class Count(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            counts[state.global_step] = stopping.early_stopping_patience_counter

    arguments = transformers.TrainingArguments(
        "out",
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        max_steps=60,
        learning_rate=0.01,
        eval_strategy="steps",
        eval_steps=5,
        save_strategy="best",
        metric_for_best_model="loss",
    )
    callbacks = [guard, stopping, Damage(), Count()]
    trainer = transformers.Trainer(Regressor(), arguments, train_dataset=rows, eval_dataset=rows, callbacks=callbacks)
    trainer.train()
    assert [incident.restored_step for incident in guard.incidents if incident.action == "rollback"] == [20]
    assert (counts[35], counts[36]) == (2, 0)
    assert trainer.lr_scheduler.get_last_lr()[0] == pytest.approx(0.01 / 60)  # short by the step that was dropped
