"""`make test-gpu`: all that needs a GPU, in ten minutes. It installs nothing, so it needs no network.

Each part has its own process, since a failed assertion in a kernel ends one. A part that fails stops no other.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
REQUIRED = ("hypothesis", "jinja2", "numpy", "pydantic", "pytest", "rich", "safetensors", "torch", "transformers")
TIMING_SECONDS, TEST_SECONDS = 120, 450


class Part(NamedTuple):
    name: str
    arguments: list[str]
    needs: tuple[str, ...] = ()


def pytest_part(name, *arguments, needs=()):
    return Part(name, ["-m", "pytest", "-q", "-rfE", "--tb=short", "-p", "no:cacheprovider", *arguments], needs)


def parts():
    marked = [path for path in sorted(ROOT.glob("tests/*/test_*.py")) if "mark.gpu" in path.read_text()]
    others = [str(path) for path in marked if path.parent.name != "gpu"]
    core = [f"tests/guard/test_{name}.py" for name in ("skipping", "watch", "rollback")]
    return [
        *(pytest_part(path.stem, "-m", "gpu", str(path)) for path in sorted(ROOT.glob("tests/gpu/test_*.py"))),
        pytest_part("other gpu tests", "-m", "gpu", *others),
        pytest_part("the guard", *core),
        pytest_part("diagnosis", "tests/diagnosis/test_cases.py"),
        pytest_part("integrations", "tests/integrations/test_contract.py", needs=("accelerate", "ignite", "lightning")),
        Part("syncs, kernels and memory", ["-m", "benchmarks.device"]),
    ]


def missing(modules):
    return ", ".join(name for name in modules if find_spec(name) is None)


def run(part, seconds):
    """Print a part's output, also if it is cut short, and return its result in a few words."""
    if absent := missing(part.needs):
        return f"not run: it needs {absent}"
    start, command = time.monotonic(), [sys.executable, "-u", *part.arguments]
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(command, cwd=ROOT, stdout=output, stderr=output, start_new_session=True)
        try:
            result = "FAILED" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            result = "FAILED: stopped"
        output.seek(0)
        print(f"\n===== {part.name}\n{output.read()}", flush=True)
    return f"{result} after {time.monotonic() - start:.0f} s"


def run_all(timed, others, timing_seconds=TIMING_SECONDS, test_seconds=TEST_SECONDS):
    """Run one part alone and then the others at once. Return whether none failed."""
    results = [run(timed, timing_seconds)]
    with ThreadPoolExecutor(len(others)) as pool:
        results += pool.map(lambda part: run(part, test_seconds), others)
    for part, result in zip([timed, *others], results, strict=True):
        print(f"{part.name:30}{result}")
    return not any(result.startswith("FAILED") for result in results)


def main():
    if absent := missing(REQUIRED):
        sys.exit(f"Install these first: {absent}. Nothing has been run.")
    import torch

    if not torch.cuda.is_available():
        sys.exit("This torch finds no CUDA device. Nothing has been run.")
    os.environ.setdefault("TEST_DEVICE", "cuda")
    sys.exit(not run_all(Part("the time of a step", ["-m", "benchmarks.gpu"]), parts()))


if __name__ == "__main__":
    main()
