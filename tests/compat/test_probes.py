"""A private API that has gone turns off one feature, with a warning, and never the guard."""

import ast
import math
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import surefoot
from surefoot._compat import dispatch
from surefoot._compat.probing import Feature

SOURCE = Path(surefoot.__file__).parent
#: What each loss costs, in the words of its warning.
REMOVED = {
    "torch._foreach_norm": "one at a time",
    "torch._C._group_tensors_by_device_and_dtype": "one at a time",
    "torch._C._nn.flatten_dense_tensors": "one at a time",
    "torch._C._current_graph_task_id": "not recorded",
    "torch._C._push_on_torch_function_stack": "not recorded",
    "torch._C._autograd._get_sequence_nr": "cannot be diagnosed",
    "torch._C._current_autograd_node": "cannot be diagnosed",
    "torch._subclasses.FakeTensor": "cannot be diagnosed",
    "torch.autograd.graph._engine_run_backward": "cannot be diagnosed",
}


@pytest.fixture
def remove(monkeypatch):
    """Remove an attribute, as if before anything had been probed."""

    def remove(name):
        forget_probes()
        monkeypatch.delattr(name)

    yield remove
    forget_probes()


def forget_probes():
    dispatch._mode_class.cache_clear()
    for module in [module for name, module in sys.modules.items() if name.startswith("surefoot.")]:
        for feature in [value for value in vars(module).values() if type(value) is Feature]:
            vars(feature).pop("is_on", None)


def train(factors):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    optimizer = torch.optim.Adam(model.parameters())
    x = torch.randn(4, 2)
    with surefoot.Guard(model, optimizer, on_fault="skip", directory=None) as guard:
        for batch in guard.watch([x * factor for factor in factors]):
            optimizer.zero_grad()
            model(batch).pow(3).mean().backward()
            optimizer.step()
    return [tensor.tolist() for tensor in model.state_dict().values()], guard.counts["faults"]


@pytest.mark.parametrize(("name", "words"), REMOVED.items())
def test_the_guard_still_skips_exactly_and_warns_once(remove, caplog, name, words):
    expected, _ = train([1, 2])
    remove(name)
    caplog.clear()
    assert train([1, math.nan, math.inf, 2]) == (expected, 2)
    assert sum(words in message for message in caplog.messages) == 1
    assert not any(record.exc_info for record in caplog.records)


@pytest.mark.parametrize(
    ("function", "words"), [("diagnose", "cannot be diagnosed"), ("check_gradients", "cannot be checked")]
)
def test_a_call_that_needs_the_feature_says_so(remove, function, words):
    remove("torch.autograd.graph._engine_run_backward")
    with pytest.raises(RuntimeError, match=f"{words}. A private API"):
        getattr(surefoot, function)(nn.Linear(2, 1), torch.ones(3, 2), lambda model, x: model(x).sum())


def test_nothing_private_is_needed_on_import():
    modules = [module.name for module in pkgutil.iter_modules([str(SOURCE / "_compat")], "surefoot._compat.")]
    # torchmetrics may import torchvision, which itself needs some of what is removed.
    script = f"import torch, torch._subclasses, torchmetrics; del {', '.join(REMOVED)}; import {', '.join(modules)}\n"
    done = subprocess.run([sys.executable, "-c", script + "from surefoot import *"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_private_api_is_used_only_in_the_compatibility_package():
    """A private name that surefoot never defines must be someone else's."""
    paths = [path for path in SOURCE.rglob("*.py") if "_compat" not in path.parts]
    nodes = [(path, node) for path in paths for node in ast.walk(ast.parse(path.read_text()))]
    ours = {"_replace", "_asdict", "_make", "_fields", "_getframe"}  # the standard library documents these
    used = []
    for path, node in nodes:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            ours.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            ours.add(node.id)
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) in ("self", "cls"):
            ours.add(node.attr)
        elif isinstance(node, ast.Attribute):
            used.append((path, node.attr))
        elif isinstance(node, ast.ImportFrom) and not node.module.startswith("surefoot"):
            used += [(path, name) for name in (*node.module.split("."), *(alias.name for alias in node.names))]
    foreign = {f"{path.relative_to(SOURCE)}: {name}" for path, name in used if is_private(name) and name not in ours}
    assert sorted(name for name in foreign if not name.startswith("integrations")) == []
