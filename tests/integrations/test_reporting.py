"""What both callbacks tell the user and the frameworks' loggers, on a dataset with one bad row."""

import math
from pathlib import Path

import lightning
import pytest
import torch
import transformers
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader

from surefoot import TrainingDiverged, all_finite
from surefoot.integrations import huggingface as for_huggingface
from surefoot.integrations import lightning as for_lightning
from tests.integrations.entry_points import QUIET, forget_accelerate, in_order, training_arguments

LOSSES = {
    "mse": nn.functional.mse_loss,
    "bce": lambda output, labels: nn.functional.binary_cross_entropy(output.sigmoid(), labels.sigmoid()),
    "normal": lambda output, labels: -torch.distributions.Normal(output, 1.0).log_prob(labels).mean(),
}


def rows(count, bad=(), column="x", value=math.nan):
    torch.manual_seed(0)
    data = [{"x": x, "labels": x.sum(0, keepdim=True)} for x in torch.randn(count, 4)]
    for index in bad:
        data[index][column][0] = value
    return data


class Regressor(nn.Linear):
    def __init__(self, loss):
        super().__init__(4, 1)
        self.loss = loss

    def forward(self, x, labels):
        return {"loss": LOSSES[self.loss](super().forward(x), labels)}


class Module(lightning.LightningModule):
    def __init__(self, loss):
        super().__init__()
        self.layer, self.loss = nn.Linear(4, 1), loss

    def training_step(self, batch):
        loss = LOSSES[self.loss](self.layer(batch["x"]), batch["labels"])
        self.log("loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log_dict({"val_loss": LOSSES[self.loss](self.layer(batch["x"]), batch["labels"]), "recall": math.nan})

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def with_lightning(data, held_out=None, loss="mse", board=False, **options):
    callback, module = for_lightning.GuardCallback(**{"on_fault": "skip"} | options), Module(loss)
    settings = QUIET | {"logger": board and TensorBoardLogger("logs"), "log_every_n_steps": 1}
    settings |= {"val_check_interval": 1} if held_out else {"limit_val_batches": 0}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, callbacks=[callback], **settings)
    trainer.fit(module, DataLoader(data, batch_size=4), held_out and DataLoader(held_out, batch_size=4))
    assert all_finite(module)
    return callback.incidents


def with_huggingface(data, held_out=None, loss="mse", board=False, **options):
    forget_accelerate()
    callback, model = for_huggingface.GuardCallback(**{"on_fault": "skip"} | options), Regressor(loss)
    arguments = training_arguments(
        per_device_train_batch_size=4,
        per_device_eval_batch_size=4,
        learning_rate=0.01,
        max_grad_norm=0,
        lr_scheduler_type="constant",
        logging_steps=1,
        eval_strategy="steps" if held_out else "no",
        report_to="tensorboard" if board else "none",
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=held_out, callbacks=[callback])
    in_order(trainer).train()
    assert all_finite(model)
    return callback.incidents


pytestmark = pytest.mark.parametrize("train", [with_lightning, with_huggingface])


def read_board():
    """Return the scalars by step, and the texts, without Hugging Face's prefix."""
    (file,) = Path().rglob("events.out.*")
    events = EventAccumulator(str(file), size_guidance={"tensors": 0}).Reload()
    tags = events.Tags()
    scalars = {tag.removeprefix("train/"): {e.step: e.value for e in events.Scalars(tag)} for tag in tags["scalars"]}
    texts = [e.tensor_proto.string_val[0] for tag in tags["tensors"] if "surefoot" in tag for e in events.Tensors(tag)]
    return scalars, [text.decode() for text in texts]


def test_the_logger_gets_the_text_which_names_the_step_that_it_has_no_loss_for(train):
    (incident,) = train(rows(16, [9]), board=True)
    scalars, (text,) = read_board()
    (missing,) = set(range(min(scalars["loss"]), max(scalars["loss"]))) - scalars["loss"].keys()
    assert (incident.step, incident.diagnosis.dataset_indices) == (2, [9])
    assert incident.message.startswith(f"Step {missing} skipped")
    assert incident.message in text
    assert "row 9" in text


def test_the_logger_gets_the_learning_rate_as_a_rollback_has_lowered_it(train):
    options = {"on_fault": "rollback", "max_consecutive_skips": 0, "rewarm_steps": 4, "replays": 0}
    assert [incident.action for incident in train(rows(16, [9]), board=True, **options)] == ["rollback"]
    first, *_, last = read_board()[0]["surefoot/learning_rate"].values()
    assert first == pytest.approx(0.01)
    assert 0 < last <= 0.0025


def test_a_run_in_which_every_step_was_skipped_raises(train):
    with pytest.raises(TrainingDiverged, match="Every step was skipped") as caught:
        train(rows(8, [0, 4]), replays=0)
    assert caught.value.incident.step == 1


@pytest.mark.parametrize("column", ["x", "labels"])
def test_a_nan_under_evaluation_gives_one_warning_with_its_row(train, column):
    (incident,) = train(rows(8), rows(12, [6], column))
    found = incident.diagnosis
    assert (incident.kind, incident.action, found.phase, found.dataset_indices) == ("warning", "warn", "input", [6])


def test_a_healthy_evaluation_is_silent(train):
    assert train(rows(8), rows(8)) == []


@pytest.mark.parametrize("action", ["warn", "skip"])
def test_a_finite_outlier_is_seen_before_its_update_and_named(train, action):
    incident = train(rows(64, [57], "labels", 1e4), on_spike=action)[0]
    assert (incident.kind, incident.action, incident.diagnosis.dataset_indices) == ("spike", action, [57])
    assert (incident.directory / "batch.safetensors").exists()


@pytest.mark.parametrize("loss", ["bce", "normal"])
def test_an_error_that_a_nan_would_raise_is_skipped(train, loss):
    (incident,) = train(rows(12, [5]), loss=loss)
    assert (incident.step, incident.action, incident.diagnosis.dataset_indices) == (1, "skip", [5])
