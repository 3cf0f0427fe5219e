"""The gradient check as a callback of each framework."""

import pytest
import torch
from torchmetrics import SumMetric

from surefoot._errors import GradientCheckError
from surefoot.integrations import huggingface, lightning
from tests.guard.rigs import make_batches
from tests.integrations.entry_points import HuggingFaceRun, LightningRun, ManualLightningRun, Model, Module, as_loader


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


class Right(Model):
    def forward(self, x, y, **_):
        logits = self.net.head(self.features(self.net.drop(self.net.norm(self.net.inp(x)))).tanh())
        return {"loss": torch.nn.functional.cross_entropy(logits, y), "logits": logits}

    def features(self, hidden):
        return hidden


class Wrong(Right):
    def features(self, hidden):
        return Doubled.apply(hidden)


class Evaluated(Module):
    def __init__(self, run):
        super().__init__(run)
        self.calls, self.samples = [], SumMetric()

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.calls.append(batch_idx)
        self.samples(len(batch["y"]))
        self.log("loss", loss, on_epoch=True, batch_size=8)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.model(**batch)["loss"], batch_size=8)

    test_step = validation_step


def all_phases_of_lightning(callbacks, **settings):
    run = LightningRun(**settings)
    run.module_class = Evaluated
    run.build(callbacks, num_sanity_val_steps=1, max_epochs=2)
    run.trainer.fit(run.module, as_loader(make_batches(3)), as_loader(make_batches(1)))
    metrics = dict(run.trainer.callback_metrics)
    run.trainer.test(run.module, as_loader(make_batches(1)), verbose=False)
    return run.state(), metrics, run.module.calls, run.module.samples.compute()


def all_phases_of_huggingface(callbacks, **settings):
    run = HuggingFaceRun(**settings).train(make_batches(3), callbacks, eval_strategy="epoch", num_train_epochs=2)
    run.trainer.predict(make_batches(1))
    return run.state(), [(entry.get("train_loss"), entry.get("eval_loss")) for entry in run.trainer.state.log_history]


both = pytest.mark.parametrize(
    ("check_class", "all_phases"),
    [(lightning.CheckGradients, all_phases_of_lightning), (huggingface.CheckGradients, all_phases_of_huggingface)],
    ids=["lightning", "huggingface"],
)


@both
@pytest.mark.parametrize("settings", [{}, {"guard": {}, "precision": "bf16"}], ids=["plain", "guarded-bf16"])
def test_a_correct_model_passes_in_every_phase_and_the_run_is_unchanged(check_class, all_phases, settings):
    check = check_class()
    assert all_phases([check], make_model=Right, **settings) == all_phases([], make_model=Right, **settings)
    assert sorted(mode for mode, _ in check.reports) == ["test", "train", "train", "validation", "validation"]
    assert all(report.ok for _, report in check.reports)


@both
def test_a_wrong_backward_is_found_in_the_chosen_phase(check_class, all_phases):
    check = check_class("train", error_on_failure=True)
    with pytest.raises(GradientCheckError):
        all_phases([check], make_model=Wrong)
    ((mode, report),) = check.reports
    assert mode == "train"
    assert any("net.inp.weight" in failure.name for failure in report.failures)
    assert not any("head" in failure.name for failure in report.failures)


@both
def test_a_skipped_batch_is_reported_and_does_not_end_the_run(check_class, all_phases):
    run = (LightningRun if check_class is lightning.CheckGradients else HuggingFaceRun)(guard={}, make_model=Right)
    check = check_class("train")
    run.train(make_batches(3, {2: "input"}), [check])
    assert [report.ok for _, report in check.reports] == [False]
    assert len(run.incidents) == 1


def test_manual_optimization_needs_a_loss_function():
    with pytest.raises(ValueError, match="Give CheckGradients a loss_fn"):
        ManualLightningRun().train(make_batches(1), [lightning.CheckGradients()])
    check = lightning.CheckGradients(loss_fn=lambda module, batch: module.model(**batch)["loss"])
    ManualLightningRun(make_model=Wrong).train(make_batches(1), [check])
    assert [report.ok for _, report in check.reports] == [False]


def test_two_checks_share_one_hugging_face_trainer():
    checks = [huggingface.CheckGradients("train", only=name) for name in ("net.head.weight", "net.inp.weight")]
    HuggingFaceRun(make_model=Wrong).train(make_batches(1), checks, num_train_epochs=2)
    assert [[report.ok for _, report in check.reports] for check in checks] == [[True, True], [False, False]]
