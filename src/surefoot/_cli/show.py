"""`surefoot show DIR [--json | --csv [FILE]]`"""

import argparse
import json
from collections import Counter
from pathlib import Path
from typing import Any

from rich.console import Console

from surefoot._errors import UsageError
from surefoot._incidents import raise_together, row_to_json, run_to_json, to_json
from surefoot._records import Totals
from surefoot._records.text import counted, printable
from surefoot._report.contents import Contents, read_folder
from surefoot._report.runs import is_silent
from surefoot._report.spreadsheet import rows_as_csv
from surefoot._report.terminal import print_contents


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory", type=Path, metavar="DIR", help="a folder of incidents, or one incident's for more detail"
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print the runs, the bad rows and the incidents as JSON")
    form.add_argument(
        "--csv", nargs="?", const="-", metavar="FILE", help="write all bad rows as CSV, to FILE or to standard output"
    )


def run(args: argparse.Namespace) -> int:
    """Print what opens, and then fail if anything did not."""
    contents = read_folder(args.directory)
    if args.json:
        print(json.dumps(_as_json(contents), indent=2))
    elif args.csv == "-":
        print(rows_as_csv(contents.bad_rows.most_common()), end="")
    elif args.csv is not None:
        _write_csv(contents, Path(args.csv))
    elif not contents.is_unreadable:
        print_contents(Console(), contents)
    raise_together(contents.errors)
    return 0


def _write_csv(contents: Contents, path: Path) -> None:
    text, count = rows_as_csv(contents.bad_rows.most_common()), len(contents.bad_rows)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Excel takes a file for UTF-8 only if it starts with a byte order mark.
        path.write_text(text, encoding="ascii" if text.isascii() else "utf-8-sig")
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from error
    Console().out(printable(f"Wrote {path}: {counted(count, 'bad row')}."), highlight=False)


def _as_json(contents: Contents) -> dict[str, Any]:
    records, rows = map(to_json, contents.incidents), contents.bad_rows.most_common()
    return {
        "runs": [run_to_json(run) | {"is_silent": is_silent(run)} for run in contents.runs],
        "totals": Totals.of_all([run.totals for run in contents.runs])._asdict() if contents.runs else None,
        "bad_rows": list(map(row_to_json, rows)),
        "bad_samples": dict(Counter(contents.bad_rows.counts).most_common()),
        "base_indices": {row.index: row.base_index for row in rows if row.base_index is not None},
        "incidents": [{k: v for k, v in record.items() if k not in ("history", "layers")} for record in records],
    }
