"""`TEST_DEVICE` says where the tests train: "cpu", "cuda", or "standin", which must be loaded before torch."""

import os

if os.environ.get("TEST_DEVICE") == "standin":
    from tests import standin  # noqa: F401
