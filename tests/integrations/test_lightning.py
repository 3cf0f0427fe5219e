"""What is particular to Lightning: its schedulers, loggers, checkpoints and manual optimization."""

import copy
import math
import subprocess
import sys
from pathlib import Path

import lightning
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import (
    LambdaCallback,
    ModelCheckpoint,
    OnExceptionCheckpoint,
    StochasticWeightAveraging,
)
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import XLAStrategy
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.optim import lr_scheduler
from torchmetrics import CatMetric, SumMetric

from surefoot import TrainingDiverged, all_finite
from surefoot.integrations.lightning import GuardCallback
from tests.guard.rigs import make_batches, plain, seed_everything, state_of, without
from tests.integrations.entry_points import QUIET, LightningRun, Model, Module, Repeatable, as_loader, failing_at


def run_of(module_class, **settings):
    run = LightningRun(**settings)
    run.module_class = module_class
    return run


def fit(module, batches, callback, **settings):
    callbacks = [callback] if callback else []
    lightning.Trainer(accelerator="cpu", max_epochs=1, callbacks=callbacks, **QUIET | settings).fit(module, batches)
    return module


class Logging(Module):
    """Logs in every way that Lightning offers, and keeps tallies of its own."""

    def __init__(self, run):
        super().__init__(run)
        self.samples, self.labels, self.seen = SumMetric(), CatMetric(), []

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.seen.append(batch_idx)
        self.samples(len(batch["y"]))
        self.labels(batch["y"])
        self.log("loss", loss, on_step=True, on_epoch=True, batch_size=8)
        self.log_dict({"batches": 1.0}, on_step=False, on_epoch=True, reduce_fx="sum", batch_size=8)
        self.log("samples", self.samples, on_step=False, on_epoch=True)
        if self.logger:
            self.logger.log_metrics({"direct": batch_idx})
        return {"loss": loss}

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.model(**batch)["loss"], batch_size=8)


def column(logger, name):
    lines = Path(logger.log_dir, "metrics.csv").read_text().splitlines()
    place = lines[0].split(",").index(name)
    return [float(cell) for line in lines[1:] if (cell := line.split(",")[place])]


class TestLogging:
    @pytest.mark.parametrize("accumulate", [1, 2])
    def test_a_skipped_step_is_left_out_and_a_replay_logs_nothing(self, accumulate):
        faults = {0: "input", 4: "forward"}
        batches, loggers = make_batches(8, faults), (CSVLogger("clean"), CSVLogger("guarded"))
        clean = run_of(Logging, accumulate=accumulate)
        clean.train(without(batches, faults, accumulate), logger=loggers[0], log_every_n_steps=1)
        run = run_of(Logging, guard={}, accumulate=accumulate).train(batches, logger=loggers[1], log_every_n_steps=1)
        for name in ("loss_step", "loss_epoch", "batches", "samples"):
            assert column(loggers[1], name) == column(loggers[0], name)
        assert run.module.labels.compute().tolist() == clean.module.labels.compute().tolist()
        assert run.module.seen == column(loggers[1], "direct") == list(range(8))
        assert [incident.diagnosis.samples for incident in run.incidents] == [[2], [2]]

    def test_counts_are_logged_when_they_change_and_at_each_logging_step(self):
        logger = CSVLogger("logs")
        run = LightningRun(guard={}).train(
            make_batches(10, {1: "input", 6: "input"}), logger=logger, log_every_n_steps=5
        )
        assert list(zip(column(logger, "step"), column(logger, "surefoot/skips"), strict=True)) == [
            (1, 1),
            (4, 1),
            (6, 2),
            (9, 2),
        ]
        assert run.trainer.callback_metrics["surefoot/skips"] == 2

    def test_a_stop_is_logged(self):
        logger = CSVLogger("logs")
        with pytest.raises(TrainingDiverged):
            LightningRun(guard={"on_fault": "stop"}).train(make_batches(3, {1: "input"}), logger=logger)
        assert column(logger, "surefoot/faults") == [1]

    def test_a_validation_inside_a_faulty_window_sees_a_clean_model_and_keeps_its_result(self):
        run = run_of(Logging, guard={}, accumulate=4).build(val_check_interval=6)
        run.trainer.fit(run.module, as_loader(make_batches(8, {4: "input"})), as_loader(make_batches(1)))
        assert math.isfinite(run.trainer.callback_metrics["val_loss"])
        assert [(i.step, i.action, i.diagnosis.samples) for i in run.incidents] == [(1, "skip", [2])]


class TestSchedulers:
    @staticmethod
    def rate_after(make_scheduler, faults, **config):
        class Scheduled(Logging):
            def configure_optimizers(self):
                return [self.run.optimizer], [{"scheduler": make_scheduler(self.run.optimizer), **config}]

        run = run_of(Scheduled, guard={}).train(make_batches(4, faults), max_epochs=3)
        assert len(run.incidents) == 3 * len(faults)
        return run.optimizer.param_groups[0]["lr"]

    @staticmethod
    def halving(optimizer):
        return lr_scheduler.ExponentialLR(optimizer, 0.5)

    @staticmethod
    def never_content(optimizer):
        """Halves the rate at each of its steps but the first."""
        return lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.99)

    @pytest.mark.parametrize("index", [0, 3], ids=["first", "last"])
    def test_a_skip_does_not_rewind_one_that_steps_by_epoch(self, index):
        assert self.rate_after(self.halving, {index: "input"}, interval="epoch") == 0.01 / 2**3

    @pytest.mark.parametrize("index", [0, 3], ids=["first", "last"])
    def test_a_skip_does_not_rewind_a_plateau_scheduler(self, index):
        assert self.rate_after(self.never_content, {index: "input"}, monitor="loss_epoch") == 0.01 / 2**2

    def test_a_plateau_scheduler_that_steps_by_batch_is_not_shown_a_skipped_one(self):
        assert self.rate_after(self.never_content, {0: "input"}, monitor="loss", interval="step") == 0.01 / 2**8

    def test_one_that_steps_every_few_batches_keeps_its_turn(self):
        assert self.rate_after(self.halving, {1: "input"}, interval="step", frequency=2) == 0.01 / 2**6


class TestCheckpoints:
    def test_a_run_resumes_exactly_while_it_warms_up_after_a_rollback(self):
        options = {"on_fault": "rollback", "max_consecutive_skips": 1, "rewarm_steps": 30}
        loader = as_loader(make_batches(20, {4: "input"}))

        class Unlucky(Module):
            def training_step(self, batch, batch_idx):
                return super().training_step(batch, batch_idx) * (math.nan if self.global_step in (16, 17) else 1)

        def start():
            saving = ModelCheckpoint("saved", filename="{epoch}", save_top_k=-1, enable_version_counter=False)
            run = run_of(Unlucky, guard=options, make_model=Repeatable)
            return run.build([saving], enable_checkpointing=True, max_epochs=2)

        whole, resumed = start(), start()
        whole.trainer.fit(whole.module, loader)
        resumed.trainer.fit(resumed.module, loader, ckpt_path="saved/epoch=0.ckpt", weights_only=True)
        assert [(i.step, i.action) for i in resumed.incidents] == [
            (4, "skip"),
            (16, "skip"),
            (17, "rollback"),
            (24, "skip"),
        ]
        assert state_of(resumed.model, resumed.optimizer) == state_of(whole.model, whole.optimizer)
        states = [run.guarded.state_dict() for run in (whole, resumed)]
        for part in ("counts", "detector", "rate", "tally"):
            assert plain(states[0][part]) == plain(states[1][part])

    def test_a_checkpoint_after_any_batch_is_clean(self):
        def save(trainer, module, output, batch, index):
            trainer.save_checkpoint(f"{index}.ckpt")

        run = LightningRun(guard={}, accumulate=3)
        run.train(make_batches(9, {0: "buffer", 4: "input"}), [LambdaCallback(on_train_batch_end=save)])
        assert all(all_finite(torch.load(f"{index}.ckpt")["state_dict"]) for index in range(9))
        assert [(i.step, i.diagnosis.samples) for i in run.incidents] == [(0, [2]), (1, [2])]

    @pytest.mark.parametrize("weights_only", [False, True])
    def test_a_model_damaged_between_steps_is_not_saved(self, weights_only):
        def damage(trainer, module):
            module.model.net.head.bias.data[0] = math.inf

        callbacks = [
            LambdaCallback(on_train_epoch_end=damage),
            ModelCheckpoint("saved", save_weights_only=weights_only),
        ]
        with pytest.raises(TrainingDiverged, match="Nothing was saved"):
            LightningRun(guard={}).train(make_batches(2), callbacks, enable_checkpointing=True)
        assert not list(Path().rglob("*.ckpt"))

    def test_after_damage_nothing_is_saved_until_the_model_is_mended(self):
        run = LightningRun(guard={}, make_optimizer=failing_at(1))
        good = copy.deepcopy(run.model.state_dict())
        callbacks = [OnExceptionCheckpoint("saved"), ModelCheckpoint("saved")]
        callbacks[1].save_on_exception = True  # Lightning 2.2 has no such argument
        with pytest.raises(TrainingDiverged, match="The state is damaged"):
            run.train(make_batches(3), callbacks, enable_checkpointing=True)
        with pytest.raises(TrainingDiverged, match="Nothing was saved"):
            run.trainer.save_checkpoint("late.ckpt")
        assert not list(Path().rglob("*.ckpt"))
        run.model.load_state_dict(good)
        run.trainer.save_checkpoint("mended.ckpt")
        assert Path("mended.ckpt").exists()

    def test_a_stop_without_damage_is_saved_with_its_incident(self):
        with pytest.raises(TrainingDiverged):
            LightningRun(guard={"on_fault": "stop"}).train(
                make_batches(3, {1: "input"}), [OnExceptionCheckpoint("saved")], enable_checkpointing=True
            )
        saved, callback = torch.load("saved/on_exception.ckpt"), GuardCallback()
        callback.load_state_dict(saved["callbacks"]["GuardCallback"])
        assert all_finite(saved["state_dict"])
        assert [incident.action for incident in callback.incidents] == ["stop"]

    def test_validating_an_earlier_checkpoint_keeps_the_later_incidents(self):
        saving = ModelCheckpoint("saved", filename="{step}", every_n_train_steps=1, save_top_k=-1)
        run = run_of(Logging, guard={}).train(make_batches(3, {2: "input"}), [saving], enable_checkpointing=True)
        run.trainer.validate(run.module, as_loader(make_batches(1)), ckpt_path="saved/step=1.ckpt", verbose=False)
        assert len(run.incidents) == 1


class Gan(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        seed_everything()
        self.automatic_optimization = False
        self.generator, self.critic = nn.Linear(2, 6), nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4))

    def training_step(self, batch):
        for_critic, for_generator = self.optimizers()
        fake = self.generator(torch.randn(8, 2))
        self.update(for_critic, self.critic(fake.detach())[0].mean() - self.critic(batch["x"])[0].mean())
        self.update(for_generator, -self.critic(fake)[0].mean() * (1 + batch["weight"].log().mean()))

    def update(self, optimizer, loss):
        self.toggle_optimizer(optimizer)
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()
        self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters()) for part in (self.critic, self.generator)]


def test_with_two_optimizers_a_fault_in_the_second_takes_back_the_first():
    faults, callback = {1: "input", 3: "forward"}, GuardCallback(on_fault="skip", directory=None)
    batches = make_batches(6, faults)
    clean = fit(Gan(), as_loader(without(batches, faults)), None)
    expected = state_of(clean, *clean.trainer.optimizers)
    guarded = fit(Gan(), as_loader(batches), callback)
    assert state_of(guarded, *guarded.trainer.optimizers) == expected
    assert guarded.global_step == 12
    assert [(i.step, i.diagnosis.phase, i.diagnosis.samples) for i in callback.incidents] == [
        (1, "input", [2]),
        (3, "forward", [2]),
    ]


@pytest.mark.parametrize(
    ("settings", "trainer_settings"),
    [
        ({"clip": 0.01}, {"gradient_clip_algorithm": "value"}),
        ({"precision": "fp16", "make_optimizer": lambda parameters: torch.optim.AdamW(parameters, fused=True)}, {}),
        ({"make_optimizer": lambda parameters: torch.optim.LBFGS(parameters, lr=0.1, max_iter=3)}, {}),
    ],
    ids=["clipped-by-value", "fused-with-a-scaler", "lbfgs"],
)
def test_a_skip_is_exact_with(settings, trainer_settings):
    faults = {1: "input"} if "precision" in settings else {1: "input", 3: "backward"}
    batches = make_batches(5, faults)
    expected = LightningRun(**settings).train(without(batches, faults), **trainer_settings).state()
    assert LightningRun(guard={}, **settings).train(batches, **trainer_settings).state() == expected


def test_a_short_last_window_is_skipped_and_the_next_epoch_goes_on():
    batches = make_batches(5, {3: "input"})
    expected = LightningRun(accumulate=3).train(batches[:3], max_epochs=2).state()
    assert LightningRun(guard={}, accumulate=3).train(batches, max_epochs=2).state() == expected


def test_a_batch_that_training_step_passes_over_is_no_fault():
    class Choosy(Module):
        def training_step(self, batch, batch_idx):
            return None if batch_idx == 1 else super().training_step(batch, batch_idx)

    expected = run_of(Choosy).train(make_batches(3)).state()
    run = run_of(Choosy, guard={}).train(make_batches(3))
    assert (run.state(), run.incidents) == (expected, [])


def test_the_guard_follows_weight_averaging_to_its_new_scheduler():
    class Plain(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            seed_everything()
            self.layer = nn.Linear(6, 3)

        def training_step(self, batch):
            return nn.functional.cross_entropy(self.layer(batch["x"]), batch["y"])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def averaged(batches, *callbacks):
        module, averaging = Plain(), StochasticWeightAveraging(0.01, swa_epoch_start=2, annealing_epochs=2)
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=4, callbacks=[*callbacks, averaging], **QUIET)
        trainer.fit(module, as_loader(batches))
        return state_of(module)

    batches, callback = make_batches(3, {2: "input"}), GuardCallback(on_fault="skip", directory=None)
    assert averaged(batches, callback) == averaged(batches[:2])
    assert [incident.step for incident in callback.incidents] == [2, 5, 8, 11]


def test_it_works_under_the_name_pytorch_lightning():
    class Old(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            loss = self.model(**batch)["loss"]
            self.log("loss", loss, on_epoch=True, batch_size=8)
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    callback = GuardCallback(on_fault="skip", directory=None)
    trainer = pytorch_lightning.Trainer(accelerator="cpu", max_epochs=1, callbacks=[callback], **QUIET)
    trainer.fit(Old(), as_loader(make_batches(3, {1: "input"})))
    assert all_finite([trainer.model, trainer.callback_metrics])
    assert callback.incidents[0].diagnosis.samples == [2]


@pytest.mark.parametrize(
    ("first", "package"),
    [
        ("lightning", "lightning.pytorch"),
        ("pytorch_lightning", "pytorch_lightning"),
        ("torchmetrics", "lightning.pytorch"),
    ],
)
def test_importing_the_callback_leaves_lightning_as_quiet_as_the_program_made_it(first, package):
    script = f"""
import logging, warnings, {first}
import surefoot.integrations.lightning
from {package}.utilities import rank_zero
logging.getLogger("{package}").setLevel(logging.WARNING)
warnings.simplefilter("always")
warnings.simplefilter("ignore", rank_zero.LightningDeprecationWarning)
rank_zero.rank_zero_info("silenced")
rank_zero.rank_zero_deprecation("silenced")
rank_zero.rank_zero_warn("still shown")
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stderr
    assert "still shown" in output
    assert "silenced" not in output


def test_a_module_can_have_a_metric_watched():
    class Observing(Module):
        def training_step(self, batch, batch_idx):
            self.run.guarded.guard.observe(ratio=torch.tensor(1.0) / (batch_idx - 1))
            return super().training_step(batch, batch_idx)

    (incident,) = run_of(Observing, guard={}).train(make_batches(3)).incidents
    assert incident.step == 1
    assert "ratio" in incident.message


def test_after_fit_nothing_is_hooked():
    run = LightningRun(guard={}).train(make_batches(3, {1: "input"}))
    assert not run.optimizer._optimizer_step_pre_hooks
    assert "save_checkpoint" not in vars(run.trainer)
    assert "backward" not in vars(run.trainer.strategy)
    assert "log" not in vars(run.module)


def test_a_second_fit_carries_on_and_a_new_trainer_starts_afresh():
    run = LightningRun(guard={}).train(make_batches(3, {1: "input"}))
    run.trainer.fit_loop.max_epochs = 2
    run.trainer.fit(run.module, as_loader(make_batches(3, {1: "input"})))
    assert [incident.step for incident in run.incidents] == [1, 4]
    fit(run.module, as_loader(make_batches(3, {2: "input"})), run.guarded)
    assert [incident.step for incident in run.incidents] == [2]


def test_an_unsupported_strategy_is_refused_by_name():
    run = LightningRun(guard={}).build()
    run.trainer._accelerator_connector.strategy = XLAStrategy.__new__(XLAStrategy)  # it is built only beside a TPU
    with pytest.raises(ValueError, match="cannot guard a run that uses XLA"):
        run.guarded.setup(run.trainer, run.module, "fit")


def test_a_training_step_that_fetches_its_own_batches_is_refused():
    class Fetching(Module):
        def training_step(self, dataloader_iter):
            return super().training_step(*next(dataloader_iter)[:2])

    with pytest.raises(ValueError, match="takes dataloader_iter"):
        run_of(Fetching, guard={}).train(make_batches(2))


def test_a_compiled_module_is_skipped_exactly_and_not_recompiled():
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return graph

    def compiled_run(batches, **settings):
        torch.compiler.reset()
        graphs.clear()
        run = LightningRun(make_model=Repeatable, **settings).build()
        run.trainer.fit(torch.compile(run.module, backend=counting), as_loader(batches))
        return run, run.state(), len(graphs)

    batches = make_batches(4, {1: "input"})
    _, *expected = compiled_run(without(batches, [1]))
    run, *found = compiled_run(batches, guard={})
    assert found == expected
    assert graphs
    assert run.incidents[0].diagnosis.samples == [2]


def test_the_learning_rate_finder_may_diverge_unguarded():
    run = run_of(Module, guard={"on_fault": "stop"}, make_optimizer=torch.optim.SGD).build()
    loader = as_loader(make_batches(12))
    Tuner(run.trainer).lr_find(
        run.module, loader, max_lr=1e30, num_training=12, early_stop_threshold=None, update_attr=False
    )
    assert not run.incidents
    with pytest.raises(TrainingDiverged):
        run.trainer.fit(run.module, as_loader(make_batches(2, {1: "input"})))
    assert [incident.step for incident in run.incidents] == [1]
