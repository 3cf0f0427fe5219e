import gc
import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import surefoot
from surefoot import _step
from surefoot._auto.session import Session
from tests.devices import STANDIN
from tests.distributed.launching import close_guards

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
_step.RAISES_ON_ILLEGAL_TRANSITION = True
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"  # so that a child process rounds its sums as this one does
os.environ.pop("SUREFOOT_NOTIFY", None)  # or the tests would alert whoever runs them


def pytest_addoption(parser):
    parser.addoption("--faults", type=int, default=150, help="how many faults the fault-injection test draws")
    parser.addoption("--programs", type=int, default=60, help="how many programs are run with and without auto()")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _no_kernel_has_failed():
    """On a GPU a failed assertion ends the process, even if its error is caught. The stand-in can start again."""
    yield
    if STANDIN:
        failed, STANDIN.state.failed_kernel = STANDIN.state.failed_kernel, b""
        assert not failed


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    """Keep what a test writes, such as incidents, out of the checkout."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def shared():
    """The folder of sample cases, curves and logs beside the checkout, where there is one."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("no folder of samples beside the checkout")
    return folder


@pytest.fixture(autouse=True)
def _distributions_check_their_arguments():
    """The first `torch.compile` turns that off for the whole process."""
    torch.distributions.Distribution.set_default_validate_args(True)


@pytest.fixture(autouse=True)
def _guards_end_with_their_test():
    yield
    close_guards()


@pytest.fixture
def auto():
    """`surefoot.auto`, closed after the test. It does not see the optimizers that earlier tests have left."""
    gc.freeze()
    yield surefoot.auto
    if Session.current:
        Session.current.close()
    gc.unfreeze()
