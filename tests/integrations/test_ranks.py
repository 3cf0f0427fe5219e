import json

import pytest

from tests.distributed.launching import torchrun
from tests.integrations.ranks import SCENARIOS


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Each rank's results. One launch runs all scenarios, since starting ranks takes longer than they do."""
    folder = tmp_path_factory.mktemp("ranks")
    torchrun(2, "-m", "tests.integrations.ranks", folder=folder)
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(results, name):
    for rank, result in enumerate(results):
        if result[name] != "passed":
            pytest.fail(f"on rank {rank}:\n{result[name]}", pytrace=False)
