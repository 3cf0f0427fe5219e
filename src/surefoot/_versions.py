"""The versions of torch and the frameworks that surefoot is tested with."""

import logging
import re
from functools import cache

logger = logging.getLogger("surefoot")

#: The oldest and the newest minor release.
TESTED = {
    "torch": ((2, 6), (2, 14)),
    "transformers": ((4, 57), (5, 27)),
    "accelerate": ((1, 10), (1, 16)),
    "lightning": ((2, 2), (2, 6)),
    "deepspeed": ((0, 20), (0, 20)),
}


class UnsupportedVersion(ImportError):
    """An installed package is too old."""


@cache
def check_version(package: str, version: str) -> None:
    """Refuse a version that is too old. A newer one only gets a warning, since its private API is probed anyway."""
    oldest, newest = TESTED[package]
    release = tuple(map(int, re.findall(r"\d+", version)[:2]))
    tested = "{} {}.{} to {}.{}".format(package, *oldest, *newest)
    if release and release < oldest:
        raise UnsupportedVersion(f"surefoot needs {tested}, and {version} is installed.", name=package)
    if release > newest:
        logger.warning("surefoot is tested with %s, and some of its features may be off with %s.", tested, version)
