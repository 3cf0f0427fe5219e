"""`surefoot run` as a user starts it. Scripts that need no torch keep most of these quick."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import surefoot
from surefoot._cli import main
from tests.distributed.launching import ROOT, torchrun

RUN = ["-m", "surefoot", "run"]
NOTHING = "surefoot: nothing was guarded"


def python(*arguments, path=()):
    folders = [*path, ROOT, Path(surefoot.__file__).parents[1]]  # an installed package may have its own `tests`
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))}
    return subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, input="typed")


def write(name, source):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(textwrap.dedent(source))


@pytest.mark.parametrize("program", [["project/train.py"], ["-m", "project.train"]])
def test_the_script_sees_what_it_would_under_python(program):
    write("site/sitecustomize.py", "import sys; sys.customized = True")
    source = """
        import sys
        print(sys.argv, __name__, __file__, sys.path, input(), sys.flags.optimize, sys.customized)
        print("torch" in sys.modules)
        sys.exit(7)
    """
    write("project/train.py", source)
    arguments = [*program, "--on-fault", "mine", "-m", "-h", "--", "two words"]
    plain = python("-O", *arguments, path=["site"])
    guarded = python("-O", *RUN, "--replays", "1", *arguments, path=["site"])
    assert (guarded.returncode, guarded.stdout) == (7, plain.stdout)
    assert guarded.stderr.startswith(NOTHING)


@pytest.mark.parametrize(("line", "status"), [("1 / 0", 1), ("os.kill(os.getpid(), 15)", -signal.SIGTERM)])
def test_the_script_ends_as_it_would_under_python(line, status):
    write("train.py", f"import os\n{line}\n")
    guarded = python(*RUN, "train.py")
    assert guarded.returncode == status
    assert guarded.stderr.partition(NOTHING)[0] == python("train.py").stderr


def test_it_guards_a_spawned_child_and_leaves_what_the_script_sets_before_torch():
    source = """
        import multiprocessing, os, sys

        def train():
            os.environ["OMP_NUM_THREADS"] = "2"
            import torch
            from tests.auto.programs import classifier, weights_after

            multiprocessing.set_start_method("fork", force=True)
            print(torch.get_num_threads(), {"transformers", "lightning"} & set(sys.modules))
            print(weights_after(classifier, bad=0, workers=1).isfinite().all().item())

        if __name__ == "__main__":
            child = multiprocessing.get_context("spawn").Process(target=train)
            child.start()
            child.join()
    """
    write("train.py", source)
    done = python(*RUN, "--directory", "kept", "--no-save-batch", "train.py")
    assert done.stdout == f"{min(2, os.cpu_count())} set()\nTrue\n", done.stderr
    assert "guarded Sequential (Adadelta) for 12 steps: 1 of 96 rows dropped" in done.stderr
    assert "Bad dataset rows: row 3, once." in done.stderr
    assert [path.name for path in Path("kept").glob("*/batch*")] == []
    assert len(surefoot.load_incidents("kept")) == 1


def test_under_torchrun_ranks_act_together_and_what_cannot_be_guarded_runs_on(tmp_path):
    output = torchrun(2, *RUN, "-m", "tests.auto.ranks", folder=tmp_path, seconds=250)
    for rank in range(2):
        assert json.loads(Path(f"rank{rank}.json").read_text()) == dict.fromkeys(
            ["ddp", "fsdp2", "join", "first", "exit", "alone"], True
        )
    assert output.count("guarded Sequential (AdamW) for 3 steps: 2 of 48 rows dropped") == 1
    assert output.count("guarded Sequential (SGD) for 4 steps: 1 of 64 rows dropped") == 1
    assert "Adagrad was not guarded: it trains no DDP, FSDP or DeepSpeed model" in output
    assert "RMSprop was not guarded: surefoot cannot guard a run that uses DDP's Join" in output
    incidents = surefoot.load_incidents("incidents")
    assert sorted(each.ranks for each in incidents if "took alone" in each.message) == [[0], [1]]
    assert [(each.ranks, each.diagnosis.op) for each in incidents[:2]] == [([1], "div")] * 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "needs a script"),
        (["python", "train.py"], "no script 'python'"),
        (["--max-skip-share", "2", "-m", "train"], "max_skip_share must be from 0 to 1"),
    ],
)
def test_bad_usage_is_named(arguments, message, capsys):
    assert main(["run", *arguments]) == 2
    assert message in capsys.readouterr().err
