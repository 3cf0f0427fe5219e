"""The manual's examples run, its links lead somewhere, and it documents all that is public."""

import inspect
import re
import runpy
from importlib import import_module
from pathlib import Path
from typing import get_args

import pytest

from surefoot._cli import _COMMANDS, main
from surefoot._records.root_cause import RootCauseKind

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MANUAL = "\n".join(page.read_text() for page in PAGES)
MODULES = ["", ".callbacks", ".schedules", ".integrations.lightning", ".integrations.huggingface"]


def code_of(page):
    """Return a page's `python` blocks as one script. Blocks marked `py` are fragments."""
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name)
def test_the_examples_run(page):
    Path("train.py").write_text(code_of(page))
    runpy.run_path("train.py", run_name="__main__")


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors_of(target), f"{name}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()] == []


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md", *ROOT.glob("examples/*.py")], ids=lambda p: p.name)
def test_no_private_term_is_used(page):
    text = re.sub(r"`harm`|`last-before-trouble\.ckpt`", "", page.read_text())  # a field's name, and a file's
    assert re.findall(r"\b(?:troubl|calm|harm)\w*", text, re.IGNORECASE) == []


def test_each_kind_of_root_cause_has_a_row_in_a_table():
    rows = set(re.findall(r"^\| `(\w+)` \|", MANUAL, re.MULTILINE))
    assert set(get_args(RootCauseKind)) - rows == set()


@pytest.mark.parametrize("command", _COMMANDS)
def test_the_reference_has_every_command_and_its_flags(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    flags = set(re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.MULTILINE))
    reference = (ROOT / "docs/reference.md").read_text()
    assert f"surefoot {command}" in reference
    # The flags of `run` are the options of the guard.
    assert [flag for flag in flags if flag not in reference and f"`{flag[2:].replace('-', '_')}" not in reference] == []


def public_parts(thing):
    """Return the names of a class's or a function's own members and arguments."""
    names = []
    functions = [thing]
    if inspect.isclass(thing):
        members = {k: v for base in thing.__mro__ if "surefoot" in base.__module__ for k, v in vars(base).items()}
        foreign = {name for base in thing.__mro__ if "surefoot" not in base.__module__ for name in vars(base)}
        names += [*members.keys() - foreign, *getattr(thing, "__dataclass_fields__", ())]
        functions = [member for name, member in members.items() if name == "__init__" or name[0] != "_"]
    for function in filter(inspect.isfunction, functions):
        parameters = inspect.signature(function).parameters.values()
        names += [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
    return [name for name in names if name[0] != "_"]


@pytest.mark.parametrize("suffix", MODULES)
def test_the_manual_has_every_public_name_and_member(suffix):
    module = import_module(f"surefoot{suffix}")
    manual = set(re.findall(r"\w+", MANUAL))
    assert [name for name in module.__all__ if name not in manual] == []
    if suffix.startswith(".integrations"):
        return  # their other members are the frameworks' hooks
    parts = [(name, part) for name in module.__all__ for part in public_parts(getattr(module, name))]
    assert [(name, part) for name, part in parts if part not in manual] == []
