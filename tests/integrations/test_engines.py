import re
from functools import cache
from importlib.util import find_spec

import pytest

from tests.distributed.launching import assert_passed, launch_scenarios
from tests.integrations.engines import SCENARIOS

pytestmark = pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed")


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    return cache(lambda word: launch_scenarios(2, "tests.integrations.engines", tmp_path_factory.mktemp("ranks"), word))


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(launch, name):
    """Each entry point has a launch of its own, which keeps them well within the limit for a hang."""
    results = launch(re.search(r"\[\w+-", name).group())
    assert_passed(results, name)
