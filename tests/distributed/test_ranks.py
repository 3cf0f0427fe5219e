import pytest

from tests.distributed.launching import assert_passed, launch_scenarios
from tests.distributed.scenarios import SCENARIOS


@pytest.fixture(scope="module", params=[2, 4], ids=lambda count: f"{count}-ranks")
def results(request, tmp_path_factory):
    return launch_scenarios(request.param, "tests.distributed.scenarios", tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(results, name):
    assert_passed(results, name)
