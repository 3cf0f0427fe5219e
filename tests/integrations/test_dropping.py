"""What the frameworks count and log before a pass's bad samples are dropped."""

import math

import pytest
import torch
import transformers
from lightning.pytorch import Callback
from torchmetrics import MeanMetric, MeanSquaredError

from surefoot.integrations.huggingface import GuardCallback
from tests.guard.rigs import make_batches, seed_everything, without_samples
from tests.integrations.entry_points import (
    LightningRun,
    Module,
    forget_accelerate,
    in_order,
    training_arguments,
)

BAD_TOKEN, BAD_ROWS = 9, (1, 14, 21)


def fine_tune(accumulate, *, filters):
    forget_accelerate()
    seed_everything()
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=10, **sizes))
    model.model.embed_tokens.requires_grad_(False).weight[BAD_TOKEN] = math.nan
    tokens = torch.randint(BAD_TOKEN, (24, 6))
    tokens[list(BAD_ROWS), 2] = BAD_TOKEN

    def collate(rows):
        batch = torch.stack([row["input_ids"] for row in rows if not (filters and BAD_TOKEN in row["input_ids"])])
        return {"input_ids": batch, "labels": batch.clone()}

    settings = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": accumulate, "logging_steps": 1}
    trainer = transformers.Trainer(
        model,
        training_arguments(optim="sgd", learning_rate=0.5, max_grad_norm=100, **settings),
        data_collator=collate,
        train_dataset=[{"input_ids": row} for row in tokens],
        callbacks=[] if filters else [GuardCallback(on_fault="skip", drop_samples=True, directory=None)],
    )
    in_order(trainer).train()
    return model.lm_head.weight, [entry["loss"] for entry in trainer.state.log_history[:-1]]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_trainers_count_of_labels_leaves_out_the_dropped_rows(accumulate):
    (weight, losses), (expected, expected_losses) = (fine_tune(accumulate, filters=each) for each in (False, True))
    torch.testing.assert_close(weight, expected)
    assert losses[1:] == pytest.approx(expected_losses[1:], rel=1e-3)


class Logs(Module):
    def __init__(self, run):
        super().__init__(run)
        self.error = MeanSquaredError()

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.error.update(batch["x"].sum(1), batch["y"].float())
        self.log("loss", loss, on_step=True, on_epoch=True, batch_size=1)
        return loss


class Losses(Callback):
    def __init__(self):
        self.outputs, self.logged = [], []

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.outputs.append(outputs["loss"].item())
        self.logged.append(trainer.callback_metrics["loss_step"].item())


@pytest.mark.parametrize("accumulate", [1, 2])
def test_lightning_logs_the_loss_of_the_kept_samples(accumulate):
    class Run(LightningRun):
        module_class = Logs

    faults = {0: "input", 3: "input", 4: "forward"}
    batches, seen, expected = make_batches(6, faults), Losses(), Losses()
    reference = Run(accumulate=accumulate).train(without_samples(batches, faults), [expected])
    run = Run(guard={"drop_samples": True}, accumulate=accumulate).train(batches, [seen])
    assert (seen.outputs, seen.logged) == (expected.outputs, expected.logged)
    assert run.trainer.callback_metrics["loss_epoch"] == reference.trainer.callback_metrics["loss_epoch"]
    assert run.module.error.compute().isfinite()


@pytest.mark.filterwarnings("ignore:Encountered `nan`")
def test_lightning_logs_no_false_loss_for_a_float_or_a_metric():
    class LogsOthers(Module):
        def __init__(self, run):
            super().__init__(run)
            self.mean, self.rows = MeanMetric(), []

        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            self.mean(loss)
            self.log_dict({"tensor": loss, "float": loss.item(), "metric": self.mean}, batch_size=1)
            return loss

        def on_train_batch_end(self, *_):
            self.rows.append(dict(self.trainer.callback_metrics))

    run = LightningRun(guard={"drop_samples": True})
    run.module_class = LogsOthers
    _, row = run.train(make_batches(2, {1: "input"})).module.rows
    assert row["float"] == row["tensor"] > 0
    assert row["metric"] > 0
