"""The built package works outside the checkout, and without its extras."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXTRAS = ["accelerate", "lightning", "matplotlib", "sklearn", "tensorboard", "torchmetrics", "transformers"]


def python(*arguments, path=""):
    environment = os.environ | {"PYTHONPATH": str(path)}
    done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A folder that holds what a wheel installs, the wheel being built from the source distribution."""
    folder = tmp_path_factory.mktemp("package")
    python("-m", "build", "--no-isolation", "--outdir", folder, ROOT)
    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", folder / "site", *folder.glob("*.whl"))
    return folder / "site"


def test_the_wheel_runs_the_demo_and_reports_on_it(installed):
    assert str(installed) in python("-c", "import surefoot; print(surefoot.__file__)", path=installed)
    assert (installed / "surefoot/py.typed").exists()
    assert "rows dropped" in python(installed / "bin/surefoot", "demo", path=installed)
    python("-m", "surefoot", "report", "incidents", "-o", "report.html", path=installed)
    assert "<svg" in Path("report.html").read_text() or "data:image" in Path("report.html").read_text()


def test_it_guards_without_the_extras_and_says_how_to_get_each(installed):
    script = f"""
        import sys
        sys.modules.update(dict.fromkeys({EXTRAS}))  # importing these now fails
        import importlib, torch, surefoot
        from surefoot._cli import main

        model = torch.nn.Linear(2, 1)
        guard = surefoot.Guard(model, torch.optim.SGD(model.parameters()), on_fault="skip")
        guard.step(torch.zeros(3, 2), lambda model, x: model(x / x).sum())
        assert guard.incidents[0].diagnosis.op == "div"
        assert [main(["show", "incidents"]), main(["demo"]), main(["report", "incidents"])] == [0, 2, 2]
        for name in ("lightning", "huggingface"):
            try:
                importlib.import_module("surefoot.integrations." + name)
            except ImportError as error:
                print(error)
    """
    output = python("-c", textwrap.dedent(script), path=installed)
    for extra in ("demo", "report", "lightning", "huggingface"):
        assert f'pip install ".[{extra}]"' in output
