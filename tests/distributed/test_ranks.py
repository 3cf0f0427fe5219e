import json

import pytest

from tests.distributed.launching import torchrun
from tests.distributed.scenarios import SCENARIOS


@pytest.fixture(scope="module", params=[2, 4], ids=lambda count: f"{count}-ranks")
def results(request, tmp_path_factory):
    """Each rank's results. One launch runs all scenarios, since starting ranks takes longer than they do."""
    folder = tmp_path_factory.mktemp("ranks")
    torchrun(request.param, "-m", "tests.distributed.scenarios", folder=folder)
    return [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(request.param)]


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(results, name):
    for rank, result in enumerate(results):
        if result[name] != "passed":
            pytest.fail(f"on rank {rank}:\n{result[name]}", pytrace=False)
