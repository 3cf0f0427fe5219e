"""What the trainers' logs and consoles hold while steps are skipped, and what `surefoot check` makes of them."""

import csv
import logging
import sys
from pathlib import Path

import pytest
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from surefoot import TrainingDiverged
from surefoot._cli import main
from tests.guard.rigs import make_batches
from tests.integrations.entry_points import HuggingFaceRun, LightningRun, Module

OPTIONS = {"max_skip_share": 1.0, "max_consecutive_skips": 99}
RUNS = {"x...." * 3: (0, "3 of 15"), "xxxx.......": (0, "4 of 11"), ".xxxx" * 3: (1, "12 of 15")}


def batches(pattern):
    return make_batches(len(pattern), {index: "input" for index, kind in enumerate(pattern) if kind == "x"})


def assert_checked(log, status, counts, capsys):
    assert main(["check", str(log)]) == status
    assert f"The guard skipped {counts} steps." in capsys.readouterr().out


@pytest.fixture
def _messages_in_stdout(capsys):
    logging.getLogger("surefoot").addHandler(handler := logging.StreamHandler(sys.stdout))
    yield
    logging.getLogger("surefoot").removeHandler(handler)


class TestHuggingFace:
    @pytest.mark.parametrize("accumulate", [1, 2])
    def test_rows_go_on_without_a_loss_while_steps_are_skipped(self, accumulate):
        pattern = "".join(kind * accumulate for kind in "..xxxx.x")
        run = HuggingFaceRun(guard=OPTIONS, accumulate=accumulate).train(batches(pattern), logging_steps=2)
        *rows, _ = run.trainer.state.log_history
        seen = [(row["step"], row["surefoot/steps"], row["surefoot/skips"], "loss" in row) for row in rows]
        assert seen == [(2, 2, 0, True), (4, 4, 2, False), (6, 6, 4, False), (8, 8, 5, True)]
        assert all(row["loss"] > 0.1 for row in rows if "loss" in row)

    def test_an_epoch_that_is_skipped_whole_gets_one_row(self):
        run = HuggingFaceRun(guard=OPTIONS)
        with pytest.raises(TrainingDiverged, match="Every step"):
            run.train(batches("xx"), logging_strategy="epoch", num_train_epochs=2)
        rows = [row for row in run.trainer.state.log_history if "train_loss" not in row]
        assert [(row["step"], row["surefoot/skips"], "loss" in row) for row in rows] == [(2, 2, False), (4, 4, False)]

    @pytest.mark.parametrize("disable_tqdm", [True, False])
    def test_console_lines_stay_short(self, disable_tqdm, capsys):
        run = HuggingFaceRun(guard=OPTIONS).train(batches(".xxx.xx"), logging_steps=4, disable_tqdm=disable_tqdm)
        run.trainer.log_metrics("train", run.output.metrics)
        output = capsys.readouterr().out
        assert "'surefoot/steps': 4, 'surefoot/skips': 3" in output
        assert "incidents" not in output
        assert max(map(len, output.splitlines())) < 220
        assert all("skipped" in row["surefoot/incidents"] for row in run.trainer.state.log_history)

    def test_the_line_of_a_stop_is_short(self, capsys):
        with pytest.raises(TrainingDiverged):
            HuggingFaceRun(guard={"on_fault": "stop"}).train(batches(".x"))
        assert 0 < len(capsys.readouterr().out) < 100

    @pytest.mark.usefixtures("_messages_in_stdout")
    @pytest.mark.parametrize("pattern", RUNS)
    def test_check_reads_each_log(self, pattern, capsys):
        run = HuggingFaceRun(guard=OPTIONS).train(batches(pattern), logging_steps=2, report_to="tensorboard")
        run.trainer.save_state()
        Path("console.log").write_text(capsys.readouterr().out)
        for log in ("console.log", "output/trainer_state.json", *Path().rglob("events.out.*")):
            assert_checked(log, *RUNS[pattern], capsys)

    def test_check_follows_a_resume_from_before_the_skips(self, capsys):
        settings = {"logging_steps": 1, "save_strategy": "steps", "save_steps": 3}
        HuggingFaceRun(guard=OPTIONS).train(batches("..x.xxxx"), **settings)
        run = HuggingFaceRun(guard=OPTIONS).build(batches("..x....."), **settings)
        run.trainer.train("output/checkpoint-3")
        run.trainer.save_state()
        Path("console.log").write_text(capsys.readouterr().out)
        for log in ("console.log", "output/trainer_state.json"):
            assert_checked(log, 0, "1 of 8", capsys)


class LogsItsLoss(Module):
    def training_step(self, batch, batch_idx):
        self.log("train_loss", loss := super().training_step(batch, batch_idx), batch_size=8)
        return loss


def fit(pattern, callbacks=(), **settings):
    run = LightningRun(guard=OPTIONS)
    run.module_class = LogsItsLoss
    return run.train(batches(pattern), callbacks, **settings)


class TestLightning:
    @pytest.mark.parametrize("every", [1, 5])
    @pytest.mark.parametrize("pattern", RUNS)
    def test_check_reads_each_log(self, pattern, every, capsys):
        loggers = [CSVLogger("table"), TensorBoardLogger("board")]
        fit(pattern, logger=loggers, log_every_n_steps=every)
        for logger in loggers:
            assert_checked(logger.log_dir, *RUNS[pattern], capsys)

    def test_rows_reach_the_file_while_steps_are_skipped(self):
        logger, on_disk = CSVLogger("table"), []

        def read(*_):
            with Path(logger.log_dir, "metrics.csv").open() as file:
                on_disk.extend((row["surefoot/skips"], row["train_loss"]) for row in csv.DictReader(file))

        fit("..xxxx", [LambdaCallback(on_train_epoch_end=read)], logger=logger, log_every_n_steps=2)
        assert on_disk[-1] == ("4", "")
