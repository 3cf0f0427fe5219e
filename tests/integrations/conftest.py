import gc
import os
from unittest import mock

import pytest


@pytest.fixture(autouse=True, scope="module")
def _quick_garbage_collection():
    """Each `train` of the Hugging Face Trainer collects garbage, which takes far longer than these runs do."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def _leave_no_settings():
    """The frameworks write their settings to the environment, where other tests' processes would find them."""
    with mock.patch.dict(os.environ):
        yield
