import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
from torch.utils.tensorboard import SummaryWriter

from surefoot._cli import main
from tests.detect.curves import falling, scaled

HEALTHY = falling(1000)
SPIKED = scaled(HEALTHY, 2, 600, 601)
DIVERGED = scaled(HEALTHY, 10, 600)
DEAD = scaled(HEALTHY, math.nan, 600)


def write(losses, column="loss"):
    rows = "".join(f"{step},{loss},1\n" for step, loss in enumerate(losses))
    Path("log.csv").write_text(f"step,{column},grad_norm\n{rows}")
    return "log.csv"


@pytest.mark.parametrize(
    ("losses", "status", "events"),
    [
        (HEALTHY, 0, []),
        (SPIKED, 0, [("spike", 600, 600)]),
        (DIVERGED, 1, [("spike", 600, 600), ("divergence", 616, 599)]),
        (DEAD, 1, [("non_finite", 600, 600)]),
    ],
)
def test_json_lists_the_events_and_the_status_gives_the_verdict(capsys, losses, status, events):
    assert main(["check", write(losses), "--json"]) == status
    expected = [{"kind": kind, "step": step, "onset": onset} for kind, step, onset in events]
    assert json.loads(capsys.readouterr().out) == {"events": expected}


@pytest.mark.parametrize(
    ("losses", "marks", "verdict"),
    [
        (HEALTHY, "", "No divergence and no non-finite loss."),
        (SPIKED, "^", "only spikes"),
        (DIVERGED, "D", "clear at step 616. Resume from a checkpoint before step 599."),
        (DIVERGED[:610], "^", "The log ends in a rise that is too short to judge."),
        (DEAD, "N", "The loss was not finite at step 600."),
    ],
)
def test_the_terminal_shows_a_plot_with_marks_and_a_verdict(capsys, losses, marks, verdict):
    main(["check", write(losses)])
    output = capsys.readouterr().out
    axis = next(line for line in output.splitlines() if "-----" in line)
    assert "█" in output
    assert axis.strip(" -").endswith(marks) if marks else not axis.strip(" -")
    assert verdict in output


def test_a_divergence_is_listed_however_many_events_follow(capsys):
    main(["check", write(DIVERGED + [math.nan, 50.0] * 100)])
    output = capsys.readouterr().out
    assert "\ndivergence " in output
    assert "82 more" in output


def test_each_run_gets_a_verdict_and_the_failed_one_is_plotted(capsys):
    rows = (f"{fold},{step},{x}\n" for fold, run in enumerate([HEALTHY, DEAD]) for step, x in enumerate(run))
    Path("log.csv").write_text("cohort,step,loss\n" + "".join(rows))
    assert main(["check", "log.csv", "--by", "cohort"]) == 1
    output = capsys.readouterr().out
    assert output.startswith("log.csv, cohort 1: steps 0 to 999")
    assert "cohort 1: The loss was not finite at step 600.\ncohort 0: No divergence" in output
    main(["check", "log.csv", "--json"])
    event = {"kind": "non_finite", "step": 600, "onset": 600, "run": "run 2"}
    assert json.loads(capsys.readouterr().out) == {"events": [event]}


def test_notes_stay_out_of_the_json(capsys):
    Path("log.csv").write_text("loss\n1\n2\n")
    assert main(["check", "log.csv", "--json"]) == 0
    output = capsys.readouterr()
    assert json.loads(output.out) == {"events": []}
    assert "rows were counted" in output.err


def test_several_losses_are_listed_until_one_is_chosen(capsys):
    Path("gan.csv").write_text("step,d_loss,g_loss\n1,0.7,nan\n")
    assert main(["check", "gan.csv"]) == 2
    assert "'d_loss', 'g_loss'. Choose one with --loss" in capsys.readouterr().err
    assert main(["check", "gan.csv", "--loss", "d_loss"]) == 0
    assert main(["check", "gan.csv", "--loss", "g_loss"]) == 1


def test_a_column_name_stays_text(capsys):
    assert main(["check", write(HEALTHY, "[/red]\x1b[2J$\\loss{$"), "--plot", "plot.svg"]) == 0
    output = capsys.readouterr().out
    assert "[/red]" in output
    assert "\x1b" not in output


@pytest.mark.parametrize(("name", "start"), [("a.png", b"\x89PNG"), ("a.svg", b"<?xml"), ("a.pdf", b"%PDF")])
def test_a_plot_is_saved_in_the_format_of_its_name(name, start):
    assert main(["check", write(DIVERGED), "--plot", name]) == 1
    assert Path(name).read_bytes().startswith(start)


@pytest.mark.parametrize("losses", [[1.0], [0.0] * 9, [math.nan] * 9, [-1e308, 1e308, 5e-324, 1.0]])
def test_degenerate_curves_can_be_plotted(capsys, losses):
    assert main(["check", write(losses), "--plot", "plot.svg"]) in (0, 1)
    assert "-----" in capsys.readouterr().out


@pytest.mark.parametrize(("name", "cause"), [("log.csv", "must end in .png"), ("absent/a.png", "No such file")])
def test_a_plot_that_cannot_be_written_is_bad_input(capsys, name, cause):
    assert main(["check", write(HEALTHY), "--plot", name]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("log", ["log.csv", "run"])
def test_check_needs_neither_torch_nor_a_unicode_terminal(log):
    write(DEAD)
    with SummaryWriter("run") as writer:
        for step, loss in enumerate(DEAD):
            writer.add_scalar("loss", loss, step)
    command = [sys.executable, "-X", "importtime", "-m", "surefoot", "check", log]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "not finite at step 600" in result.stdout
    assert "rich" in imported
    assert "torch" not in imported


def limited(code, megabytes, *arguments):
    """Run `surefoot` in a process that may grow by so much from the end of that code on."""
    script = f"""
import resource, sys
from surefoot._cli import main
{code}
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + {megabytes} * 2**20,) * 2)
sys.exit(main(sys.argv[1:]))
"""
    return subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, timeout=60)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
@pytest.mark.parametrize(
    ("code", "megabytes", "arguments"),
    [
        ("import surefoot._cli.check", 3, ["check", "log.csv"]),
        ("", 3, ["check", "log.csv"]),
        ("import rich.console", 3, ["demo"]),
        ("", 60, ["check", "events.out.tfevents.1"]),
    ],
    ids=["reading", "importing", "loading torch", "loading OpenBLAS"],
)
def test_running_out_of_memory_is_not_a_failed_run(code, megabytes, arguments):
    Path("events.out.tfevents.1").touch()
    write([2.5] * 100_000)
    result = limited(code, megabytes, *arguments)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "out of memory" in result.stderr
