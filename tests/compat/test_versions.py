import importlib
import re
from contextlib import nullcontext
from pathlib import Path

import pytest

import surefoot
from surefoot._compat.python import _name_from_source
from surefoot._extras import needs_extra
from surefoot._versions import TESTED, check_version

ROOT = Path(__file__).parents[2]


def test_an_old_version_is_refused_in_one_sentence():
    with pytest.raises(ImportError, match=r"^surefoot needs torch 2\.6 to 2\.14, and 2\.5\.1\+cu121 is installed\.$"):
        check_version("torch", "2.5.1+cu121")


def test_a_newer_version_gets_one_warning_and_a_tested_one_none(caplog):
    for version in ("2.6.0a0+git1234", "2.10.0", "2.14.9", "unknown", "3.0.0.dev1", "3.0.0.dev1"):
        check_version("torch", version)
    assert caplog.messages == [
        "surefoot is tested with torch 2.6 to 2.14, and some of its features may be off with 3.0.0.dev1."
    ]


def test_a_frameworks_version_is_checked_before_its_integration_is_imported(monkeypatch):
    monkeypatch.setattr("transformers.__version__", "4.40.2")
    with pytest.raises(ImportError, match=r"needs transformers 4\.57 to "), needs_extra("huggingface"):
        pytest.fail("the imports were tried")


def test_the_oldest_versions_are_the_same_everywhere():
    declared = dict(
        re.findall(r'"([\w-]+)>=([\d.]+)"', (ROOT / "pyproject.toml").read_text().partition("[project]")[2])
    )
    pinned = dict(re.findall(r"^([\w-]+)==([\d.]+)", (ROOT / "constraints-oldest.txt").read_text(), re.MULTILINE))
    assert [name for name, bound in declared.items() if not f"{pinned[name]}.".startswith(f"{bound}.")] == []
    for name in declared.keys() & TESTED.keys():
        assert declared[name] == "{}.{}".format(*TESTED[name][0])


def test_an_error_during_a_lazy_import_is_not_hidden(tmp_path, monkeypatch):
    (tmp_path / "_broken.py").write_text("import math\nmath.no_such_name\n")
    importlib.invalidate_caches()
    monkeypatch.setattr(surefoot, "__path__", [*surefoot.__path__, str(tmp_path)])
    monkeypatch.setitem(surefoot._HOMES, "Broken", "_broken")
    with pytest.raises(ImportError, match="module 'math' has no attribute 'no_such_name'"):
        from surefoot import Broken  # noqa: F401


class Outer:
    class Inner:
        @staticmethod
        def method(
            argument=None,
        ):
            with argument or nullcontext():

                def local():
                    pass

                return local


@pytest.mark.parametrize("function", [Outer.Inner.method, Outer.Inner.method(), check_version.__wrapped__])
def test_qualified_names_are_found_without_python_3_11(function):
    code = function.__code__
    assert _name_from_source(code.co_filename, code.co_firstlineno, code.co_name) == function.__qualname__
