import os
from unittest import mock

import pytest


@pytest.fixture(autouse=True)
def _leave_no_settings():
    """The frameworks write their settings to the environment, where other tests' processes would find them."""
    with mock.patch.dict(os.environ):
        yield
