"""`surefoot show DIR`"""

import argparse
from pathlib import Path

from rich.console import Console

from surefoot._incidents import load_readable, raise_together
from surefoot._report.terminal import print_incidents


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the arguments."""
    parser.add_argument(
        "directory", type=Path, metavar="DIR", help="a folder of incidents, or one incident's for more detail"
    )


def run(args: argparse.Namespace) -> int:
    """Print the incidents that open, and then fail if any did not."""
    incidents, errors = load_readable(args.directory)
    if incidents or not errors:
        print_incidents(Console(), incidents)
    raise_together(errors)
    return 0
