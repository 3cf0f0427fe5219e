"""`surefoot show DIR [--json]`"""

import argparse
import json
from pathlib import Path
from typing import Any

from rich.console import Console

from surefoot._incidents import raise_together, to_json
from surefoot._report.contents import Contents, read_folder
from surefoot._report.terminal import print_contents


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory", type=Path, metavar="DIR", help="a folder of incidents, or one incident's for more detail"
    )
    parser.add_argument("--json", action="store_true", help="print the bad rows and the incidents as JSON")


def run(args: argparse.Namespace) -> int:
    """Print what opens, and then fail if anything did not."""
    contents = read_folder(args.directory)
    if args.json:
        print(json.dumps(_as_json(contents), indent=2))
    elif contents.incidents or not contents.errors:
        print_contents(Console(), contents)
    raise_together(contents.errors)
    return 0


def _as_json(contents: Contents) -> dict[str, Any]:
    records = map(to_json, contents.incidents)
    return {
        "bad_samples": dict(contents.bad_rows.counts.most_common()),
        "base_indices": contents.bad_rows.base_indices,
        "incidents": [{k: v for k, v in record.items() if k not in ("history", "layers")} for record in records],
    }
