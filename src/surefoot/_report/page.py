"""One HTML page that needs no network and runs no script."""

import base64
from collections.abc import Sequence

import jinja2
from markupsafe import Markup

from surefoot._records.diagnosis import about_rows
from surefoot._records.text import printable, short_path
from surefoot._report import runs, tables
from surefoot._report.contents import Contents
from surefoot._report.plots import plot_history, plot_layers


def render_page(contents: Contents, *, title: str) -> str:
    """Return the page."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("surefoot._report"),
        autoescape=True,
        finalize=_visible,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "about_rows": about_rows,
        "base64": lambda data: base64.b64encode(data).decode(),
        "dedent": _dedent,
        "short_path": short_path,
    }
    contents = contents.as_shown()
    incidents = contents.incidents
    earlier = {id(incident): incidents[:index] for index, incident in enumerate(incidents)}
    plots = [(plot_history(first, earlier[id(first)]), plot_layers(first)) for first, *_ in contents.groups]
    return environment.get_template("page.html").render(
        title=title, contents=contents, plots=plots, tables=tables, runs=runs
    )


def _visible(value: object) -> object:
    """Spell out the characters, such as a right-to-left override, that escaping for HTML lets through."""
    return value if isinstance(value, Markup) else printable(str(value))


def _dedent(lines: Sequence[tuple[int, str]]) -> list[tuple[int, str]]:
    margin = min((len(text) - len(text.lstrip()) for _, text in lines if text.strip()), default=0)
    return [(number, text[margin:].rstrip()) for number, text in lines]
