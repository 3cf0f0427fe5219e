import pytest

from tests.distributed.launching import assert_passed, launch_scenarios
from tests.recovery.ranks import SCENARIOS


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return launch_scenarios(2, "tests.recovery.ranks", tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(results, name):
    assert_passed(results, name)
