import json
import math
import re
from pathlib import Path

import pytest
from lightning.pytorch.loggers import CSVLogger
from torch.utils.tensorboard import SummaryWriter
from transformers import TrainerState

from surefoot._errors import UsageError
from surefoot._logs.files import MAX_BYTES
from tests.logs.reading import read_curve

ROWS = [{"step": 10, "loss": 2.5, "grad_norm": 1.0}, {"step": 20, "loss": 0.125, "grad_norm": 3.0}]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


def read(text, name="log.jsonl"):
    Path(name).write_text(text)
    return read_curve(Path(name))


def assert_is_the_run(curve):
    assert (curve.steps, curve.losses, curve.grad_norms) == ([10, 20], [2.5, 0.125], [1.0, 3.0])


def write_events(rows, new_style=False):
    with SummaryWriter("run") as writer:
        writer.add_text("loss_function", "cross entropy")
        for row in rows:
            for name in ("loss", "grad_norm"):
                writer.add_scalar(f"train/{name}", row[name], row["step"], new_style=new_style)
            writer.add_scalar("eval/loss", 9.0, row["step"])
    return max(Path("run").iterdir())


@pytest.mark.parametrize(
    "text",
    [
        LINES,
        f'{{"config": {{"lr": 1}}}}\n\n{LINES}{{"step": 30, "loss": null}}\n{{"step": 40, "loss": "n/a"}}',
        json.dumps(ROWS),
        json.dumps({"log_history": ROWS}),
        json.dumps({name: [row[name] for row in ROWS] for name in ROWS[0]}),
        json.dumps({"history": {name: {i: row[name] for i, row in enumerate(ROWS)} for name in ROWS[0]}}, indent=2),
        "\n".join(
            json.dumps({"step": r["step"], "tag": k, "value": r[k]}) for k in ("loss", "grad_norm") for r in ROWS
        ),
        "\n".join(json.dumps({"step": row["step"], "train": row | {"step": None}}) for row in ROWS),
    ],
)
@pytest.mark.parametrize("name", ["log.json", "log.txt"])
def test_json_reads_the_same_in_every_layout(text, name):
    assert_is_the_run(read(text, name))


def test_the_line_that_a_killed_run_left_unfinished_is_noted():
    curve = read(LINES + '{"step": 30, "lo')
    assert_is_the_run(curve)
    assert curve.notes == ["Line 3, the last, is cut short and was left out."]


def test_a_trainer_state_gives_the_training_loss_and_not_the_summary():
    history = [{"step": 0, "eval_loss": 9.0}, *ROWS, {"step": 20, "train_loss": 9.0}]
    TrainerState(log_history=history).save_to_json("trainer_state.json")
    assert_is_the_run(read_curve(Path()))


def test_a_keras_history_is_read_by_epoch():
    curve = read('{"accuracy": [0.5, 0.6], "loss": [2.5, NaN], "val_loss": [9, 9]}', "history.json")
    assert (curve.unit, curve.steps, repr(curve.losses)) == ("epoch", [1, 2], "[2.5, nan]")


@pytest.mark.parametrize("path", ["run", "run/metrics"])
def test_an_mlflow_run_is_read_from_its_folder(path):
    Path("run/metrics/train").mkdir(parents=True)
    for name, key in (("train/loss", "loss"), ("grad_norm", "grad_norm"), ("val_loss", "step")):
        Path("run/metrics", name).write_text("".join(f"1700000000000 {row[key]} {row['step']}\n" for row in ROWS))
    assert_is_the_run(read_curve(Path(path)))


def test_an_mlflow_metric_that_was_logged_without_steps_is_counted():
    curve = read("1700000000000 2.5 0\n1700000000001 0.125 0\n", "nll")
    assert (curve.steps, curve.losses) == ([1, 2], [2.5, 0.125])


def test_an_unknown_format_gets_the_list_of_those_that_are_read():
    with pytest.raises(UsageError, match=r"These formats are read: console output .* TensorBoard"):
        read("<html>\n<p>Not found</p>\n</html>\n", "log.txt")


def test_a_dead_transformers_run_reads_as_nan():
    TrainerState(log_history=[{"step": 30, "loss": 0.0, "grad_norm": math.nan}]).save_to_json("state.json")
    assert math.isnan(read_curve(Path("state.json")).losses[0])


def test_lightnings_logger_is_read_from_its_folder():
    logger = CSVLogger(".")
    for row in ROWS:
        logger.log_metrics({"train_loss": row["loss"], "grad_norm": row["grad_norm"]}, row["step"])
        logger.log_metrics({"val_loss": 9.0}, row["step"])
    logger.save()
    assert_is_the_run(read_curve(Path(logger.log_dir)))


@pytest.mark.parametrize("new_style", [False, True])
def test_an_event_file_is_read(new_style):
    assert_is_the_run(read_curve(write_events(ROWS, new_style=new_style)))


def test_a_folder_of_event_files_is_one_resumed_run():
    write_events([ROWS[0], ROWS[1] | {"loss": 9.0}]).rename("run/events.out.tfevents.1")
    write_events(ROWS[1:])
    assert_is_the_run(read_curve(Path("run")))


def test_an_event_file_that_is_cut_short_is_noted():
    path = write_events(ROWS)
    path.write_bytes(path.read_bytes()[:-5])
    curve = read_curve(path)
    assert_is_the_run(curve)
    assert "cut short" in curve.notes[0]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", b'{"loss": 1}\n{oops\n{"loss": 1}\n', "line 2 is not valid JSON"),
        ("a.jsonl", b'{"loss": 1}\n[2]\n', "line 2 is not a JSON object"),
        ("a.jsonl", b'{"loss": [1, 2]}\n{"loss": 1}', "line 1, under 'loss': [1, 2] is not a number"),
        ("a.jsonl", b'{"loss": true}\n', "True is not a number"),
        ("a.json", b'{\n"log_history": [{"loss": 1}', "line 2 is not valid JSON"),
        ("a.json", b'{\n"epoch": 1}', "no column is named like a loss"),
        ("a.json", b"3", "neither a list of rows nor a list for each metric"),
        ("a.txt", b"Downloading the data\nDone in 3 s\n", "read as a table"),
        ("loss", b"1700000000000 2.5 1\n1700000000001 2.4\n", "line 2 of 'loss' is not a time, a value and a step"),
        ("a.json", b'{"log_history": []}', "no logged values"),
        pytest.param("a.json", b"[" * 100_000, "nested too deeply", id="deep"),
        pytest.param("a.json", b'[{"loss": ' + b"9" * 5000 + b"}]", "too many digits", id="digits"),
        ("a.csv", "step,loss\n1,2\n".encode("utf-16"), "not UTF-8"),
        ("events.out.tfevents.1", b"step,loss\n1,2\n2,3\n", "does not start a TensorBoard record"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(name, content, cause):
    Path(name).write_bytes(content)
    with pytest.raises(UsageError, match=f"Cannot read {name}: .*{re.escape(cause)}"):
        read_curve(Path(name))


@pytest.mark.parametrize(("name", "cause"), [("absent.csv", "No such file"), (".", "this folder holds no")])
def test_a_path_with_no_log_is_refused(name, cause):
    with pytest.raises(UsageError, match=cause):
        read_curve(Path(name))


def test_an_oversized_file_is_refused_unread():
    with open("huge.csv", "wb") as file:
        file.truncate(2 * MAX_BYTES)
    with pytest.raises(UsageError, match="1,024 MiB, and the limit is 512 MiB"):
        read_curve(Path("huge.csv"))


@pytest.mark.parametrize(
    ("name", "column", "rows", "first_loss"),
    [
        ("gmnn_sparse.metrics.csv", "train_loss", 140, 0.002673182636499405),
        ("mt5.trainer_state.json", "loss", 700, 25.5062),
        ("multi_eval.trainer_state.json", "loss", 30, 1.1074),
    ],
)
def test_published_logs_are_read(shared, name, column, rows, first_loss):
    curve = read_curve(shared / "logs" / name)
    assert (curve.columns.loss, len(curve.steps), curve.losses[0]) == (column, rows, first_loss)


def test_a_folder_of_runs_is_refused_with_the_way_to_a_log(tmp_path):
    (tmp_path / "version_0").mkdir()
    (tmp_path / "version_0/metrics.csv").write_text("step,loss\n0,1\n")
    with pytest.raises(UsageError, match=r"one level down is .*version_0/metrics\.csv"):
        read_curve(tmp_path)
