import pytest

from tests.distributed.communicating import SCENARIOS
from tests.distributed.launching import assert_passed, launch_scenarios

MODULE = "tests.distributed.communicating"


@pytest.fixture(scope="module")
def on_two(tmp_path_factory):
    return launch_scenarios(2, MODULE, tmp_path_factory.mktemp("ranks"))


@pytest.fixture(scope="module")
def on_four(tmp_path_factory):
    return launch_scenarios(4, MODULE, tmp_path_factory.mktemp("ranks"), "TensorParallelAndSharded")


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(on_two, name):
    assert_passed(on_two, name)


@pytest.mark.parametrize(
    "name", [name for name in SCENARIOS if "TensorParallelAndSharded" in name], ids="4-ranks-{}".format
)
def test_two_replicas_of_a_tensor_parallel_model(on_four, name):
    assert_passed(on_four, name)
