"""`surefoot report DIR -o FILE.html`"""

import argparse
from pathlib import Path

from rich.console import Console

from surefoot._errors import UsageError
from surefoot._incidents import raise_together
from surefoot._records.text import printable
from surefoot._report.contents import read_folder
from surefoot._report.tables import tally


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", type=Path, metavar="DIR", help="a folder of incidents, or one incident's")
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("report.html"), metavar="FILE", help="default: report.html"
    )


def run(args: argparse.Namespace) -> int:
    """Write the page for the incidents that open, and then fail if any did not."""
    from surefoot._report.page import render_page  # here, a missing extra is reported and --help works

    contents = read_folder(args.directory)
    if not contents.is_unreadable:
        page = render_page(contents, title=args.directory.resolve().name)
        try:
            args.output.parent.mkdir(parents=True, exist_ok=True)
            args.output.write_text(page, encoding="utf-8")
        except OSError as error:
            raise UsageError(f"Cannot write {args.output}: {error.strerror}.") from error
        Console().out(printable(f"Wrote {args.output}: {tally(contents.incidents)}."), highlight=False)
    raise_together(contents.errors)
    return 0
