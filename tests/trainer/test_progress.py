import builtins
import re
import time

import pytest

from surefoot.callbacks import on_end_training, on_sample
from tests.trainer.runs import batches, make

slow = on_sample(lambda state: time.sleep(0.06))


@pytest.fixture(autouse=True)
def _plain_environment(monkeypatch):
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def terminal(monkeypatch):
    for name, value in {"TTY_COMPATIBLE": "1", "TERM": "xterm", "COLUMNS": "120"}.items():
        monkeypatch.setenv(name, value)


def test_a_log_gets_one_plain_line_per_epoch(capsys):
    make(slow, progress=True).fit(batches(3), batches(1), epochs=2)
    out, err = capsys.readouterr()
    assert re.fullmatch(r"(Epoch [12]/2  loss [\d.]+  val_loss [\d.]+  [\d.]+ s\n){2}", err)
    assert out == ""


@pytest.mark.usefixtures("terminal")
def test_a_terminal_gets_a_bar_and_its_cursor_back_after_an_exception(capsys):
    with pytest.raises(ZeroDivisionError):
        make(slow, on_end_training(lambda state: 1 / 0), progress=True).fit(batches(4))
    err = capsys.readouterr().err
    assert "━" in err
    assert "running_loss" in err
    assert err.rindex("\x1b[?25h") > err.rindex("\x1b[?25l")


def test_a_notebook_gets_one_line_that_is_rewritten(capsys, monkeypatch):
    monkeypatch.setattr(builtins, "get_ipython", type("ZMQInteractiveShell", (), {}), raising=False)
    make(slow, progress=True).fit(batches(4))
    out, err = capsys.readouterr()
    assert "\rEpoch 1/1 train" in out
    assert (out.count("\n"), "\x1b" in out, err) == (1, False, "")


@pytest.mark.usefixtures("terminal")
def test_a_metric_s_name_stays_text(capsys):
    make(slow, metrics={"[/bold]\x1b[2J": "acc"}, progress=True).fit(batches(3))
    err = capsys.readouterr().err
    assert "[/bold]\\x1b[2J" in err
    assert "\x1b[2J" not in err


def test_it_can_be_turned_off(capsys):
    make(progress=False).fit(batches())
    assert capsys.readouterr() == ("", "")
