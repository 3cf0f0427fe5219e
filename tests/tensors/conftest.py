import pytest

from tests.devices import DEVICE, built_on


@pytest.fixture(autouse=True)
def _on_the_device():
    with built_on(DEVICE):
        yield
