import gc

import pytest

import surefoot
from surefoot._auto.session import Session


@pytest.fixture
def auto():
    """`surefoot.auto`, closed after the test. It does not see the optimizers that earlier tests have left."""
    gc.freeze()
    yield surefoot.auto
    if Session.current:
        Session.current.close()
    gc.unfreeze()
