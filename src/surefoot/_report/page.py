"""One HTML page that needs no network and runs no script."""

import base64
from collections.abc import Sequence

import jinja2
from markupsafe import Markup

from surefoot._incidents import Incident
from surefoot._records.paths import short_path
from surefoot._records.text import printable
from surefoot._report import tables
from surefoot._report.plots import plot_history


def render_page(incidents: Sequence[Incident], *, title: str, errors: Sequence[Exception] = ()) -> str:
    """Return the page. `errors` are those of the incidents that could not be opened."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("surefoot._report"),
        autoescape=True,
        finalize=_visible,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "base64": lambda data: base64.b64encode(data).decode(),
        "dedent": _dedent,
        "short_path": short_path,
    }
    plots = [plot_history(incident, incidents[:index]) for index, incident in enumerate(incidents)]
    template = environment.get_template("page.html")
    return template.render(title=title, incidents=incidents, errors=errors, plots=plots, tables=tables)


def _visible(value: object) -> object:
    """Spell out the characters, such as a right-to-left override, that escaping for HTML lets through."""
    return value if isinstance(value, Markup) else printable(str(value))


def _dedent(lines: Sequence[tuple[int, str]]) -> list[tuple[int, str]]:
    margin = min((len(text) - len(text.lstrip()) for _, text in lines if text.strip()), default=0)
    return [(number, text[margin:].rstrip()) for number, text in lines]
