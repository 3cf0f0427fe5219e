"""`make test-gpu` gets the most out of a GPU that is at hand for a few minutes."""

import re

import pytest

from tests.gpu import __main__ as target


def test_every_part_runs_although_others_fail_or_hang(capsys):
    def part(name, code, needs=()):
        return target.Part(name, ["-c", code], needs)

    others = [
        part("hangs", "import time; print('so far'); time.sleep(600)"),
        part("passes", "pass"),
        part("lacks", "pass", needs=("no_such_module",)),
    ]
    assert not target.run_all(part("fails", "raise SystemExit(1)"), others, 60, 5)
    output = capsys.readouterr().out
    assert "so far" in output
    assert re.search(
        r"fails +FAILED .*\nhangs +FAILED: stopped.*\npasses +passed.*\nlacks +not run: it needs no_su", output
    )


def test_the_parts_exist_and_fit_in_ten_minutes():
    files = [argument for part in target.parts() for argument in part.arguments if argument.endswith(".py")]
    assert [file for file in files if not (target.ROOT / file).exists()] == []
    assert target.TIMING_SECONDS + target.TEST_SECONDS <= 570


def test_a_missing_dependency_is_named_before_anything_runs(monkeypatch):
    dependencies = re.search(r"^dependencies = \[(.*?)\]", (target.ROOT / "pyproject.toml").read_text(), re.S | re.M)
    assert set(re.findall(r'"(\w+)', dependencies[1])) <= set(target.REQUIRED)
    monkeypatch.setattr(target, "REQUIRED", ("torch", "no_such_module"))
    with pytest.raises(SystemExit, match=r"Install these first: no_such_module\. Nothing"):
        target.main()
