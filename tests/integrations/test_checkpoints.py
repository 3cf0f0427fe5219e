"""A checkpoint that is written while the run is not healthy never costs the last good one, which the log names."""

import os
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from transformers import TrainerCallback

from surefoot import TrainingDiverged
from tests.guard.rigs import make_batches
from tests.integrations.entry_points import HuggingFaceRun, LightningRun, as_loader

OPTIONS = {"replays": 0, "max_consecutive_skips": 2}


def batches(pattern):
    """Return a good batch for each "." and a bad one for each "x"."""
    return make_batches(len(pattern), {index: "input" for index, kind in enumerate(pattern) if kind == "x"})


class TestHuggingFace:
    @staticmethod
    def build(pattern, callbacks=(), limit=1):
        saving = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": limit}
        return HuggingFaceRun(guard=OPTIONS).build(batches(pattern), callbacks, **saving).trainer

    def test_the_good_one_stays_until_the_trouble_is_over(self):
        on_disk = []

        class Listing(TrainerCallback):
            def on_save(self, *args, **kwargs):
                on_disk.append(sorted(int(name.split("-")[1]) for name in os.listdir("output")))

        trainer = self.build("..xx.", [Listing()])
        trainer.train()
        assert on_disk == [[1], [2], [2, 3], [2, 4], [5]]
        assert trainer.args.save_total_limit == 1

    def test_a_stop_and_a_resumed_run_name_the_good_one(self, caplog):
        good = os.path.abspath("output/checkpoint-1")
        with pytest.raises(TrainingDiverged) as stop:
            self.build(".xxx").train()
        assert f"last good checkpoint is {good}." in str(stop.value)
        with pytest.raises(TrainingDiverged):
            self.build(".xxx").train(resume_from_checkpoint=True)
        assert f"when it was not healthy. The last good checkpoint is {good}." in caplog.text
        caplog.clear()
        self.build("..").train(good)
        assert not caplog.text


class TestLightning:
    @staticmethod
    def fit(pattern, resume=None, **saving):
        saving = ModelCheckpoint("saved", filename="{step}", every_n_train_steps=1, **saving)
        run = LightningRun(guard=OPTIONS).build([saving], enable_checkpointing=True)
        run.trainer.fit(run.module, as_loader(batches(pattern)), ckpt_path=resume)

    @staticmethod
    def steps_on_disk():
        return {file.name: torch.load(file)["global_step"] for file in Path("saved").iterdir()}

    def test_good_ones_are_neither_deleted_nor_overwritten(self):
        with pytest.raises(TrainingDiverged, match=r"last good checkpoint is .*last-before-trouble\.ckpt"):
            self.fit("..xxx", save_last=True)
        assert self.steps_on_disk() == {
            "step=2.ckpt": 2,
            "last-before-trouble.ckpt": 2,
            "step=4.ckpt": 4,
            "last.ckpt": 4,
        }

    def test_they_are_deleted_once_the_trouble_is_over(self):
        self.fit(".xx.", save_last=True)
        assert self.steps_on_disk() == {"step=4.ckpt": 4, "last.ckpt": 4}

    def test_a_resumed_run_is_told_of_the_good_one(self, caplog):
        self.fit(".x")
        self.fit(".x.", resume="saved/step=2.ckpt")
        assert f"The last good checkpoint is {os.path.abspath('saved/step=1.ckpt')}." in caplog.text


class Watch(TrainerCallback):
    """Notes the last good checkpoint that the run's log names before each step, and whether it is on disk."""

    def __init__(self, run):
        self.run, self.seen = run, []

    def on_step_begin(self, *args, **kwargs):
        self.log = self.run.guarded.guard._controller.state.log
        self.seen.append(self.named())

    def named(self):
        if found := self.log.checkpoint:
            assert os.path.exists(found.path)
            return Path(found.path).name, found.step
        return None


class TestTheLogOfHuggingFace:
    @staticmethod
    def train(pattern, resume=None, **settings):
        watch = Watch(run := HuggingFaceRun(guard=OPTIONS))
        run.build(batches(pattern), [watch], save_strategy="steps", save_steps=1, **settings).trainer.train(resume)
        return [each and each[1] for each in (*watch.seen, watch.named())], watch.named()

    def test_it_names_the_last_good_one(self):
        assert self.train("x.xx.", save_total_limit=1) == ([None, None, 2, 2, 2, 5], ("checkpoint-5", 5))

    def test_it_names_the_best_one_once_the_trainer_has_deleted_the_last(self):
        best = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss", "greater_is_better": True}
        _, (name, step) = self.train("....", save_total_limit=1, **best)
        assert os.listdir("output") == [name] == [f"checkpoint-{step}"]
        assert step < 4

    def test_a_resumed_run_names_its_checkpoint_if_that_is_good(self):
        self.train(".x")
        assert self.train(".xx", "output/checkpoint-2")[0] == [None, None]
        assert self.train(".xx", "output/checkpoint-1")[0] == [1, 1, 1]


class TestTheLogOfLightning:
    @staticmethod
    def fit(pattern, resume=None, callbacks=(), **saving):
        watch = Watch(run := LightningRun(guard=OPTIONS))
        saving = ModelCheckpoint("saved", filename="{step}", every_n_train_steps=1, **saving)
        run.build([saving, *callbacks], enable_checkpointing=True, max_epochs=2 if resume else 1)
        run.trainer.callbacks.append(LambdaCallback(on_train_batch_start=watch.on_step_begin))
        run.trainer.fit(run.module, as_loader(batches(pattern)), ckpt_path=resume)
        return [*watch.seen, watch.named()]

    def test_it_follows_a_file_that_a_bad_checkpoint_replaces(self):
        aside = ("last-before-trouble.ckpt", 1)
        assert self.fit(".xx.", save_last=True) == [None, ("last.ckpt", 1), aside, aside, ("last.ckpt", 4)]

    def test_it_names_the_one_before_once_the_last_is_deleted(self):
        def remove(trainer, *_):
            trainer.strategy.remove_checkpoint("saved/step=2.ckpt")

        *_, last = self.fit("..", callbacks=[LambdaCallback(on_train_epoch_end=remove)], save_top_k=-1)
        assert last == ("step=1.ckpt", 1)

    def test_a_resumed_run_names_its_checkpoint_if_that_is_good(self):
        self.fit(".x", save_top_k=-1)
        assert self.fit("..", "saved/step=2.ckpt")[0] is None
        assert self.fit("..", "saved/step=1.ckpt")[0] == ("step=1.ckpt", 1)
