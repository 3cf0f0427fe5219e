"""The table of patches is what is replaced, what the manual lists, and all that is left to undo."""

import json
import re
import subprocess
import sys
from pathlib import Path

from surefoot._patching.table import PATCHES

ROOT = Path(__file__).parents[2]
NAMES = {target.partition(":")[2].rpartition(".")[2] for group in PATCHES.values() for target in group}
PROGRAM = """
import gc, json, sys
import torch, torch._dynamo, torch.distributed.algorithms.join, torch.optim.swa_utils
import surefoot

def attributes():
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] in ("torch", "sys")]
    classes = [value for module in modules for value in list(vars(module).values()) if issubclass(type(value), type)]
    found = {(id(owner), name): value for owner in modules + classes for name, value in list(vars(owner).items())}
    return {key: value for key, value in found.items() if callable(value) or type(value) is classmethod}

def train():
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters())
    for x in torch.utils.data.DataLoader(torch.ones(4, 2)):
        model(x).sum().backward()
        optimizer.step()
    return optimizer

def changed():
    now = attributes()
    return sorted({name for (owner, name), value in before.items() if now.get((owner, name)) is not value})

with surefoot.auto(directory=None):  # so that all that is imported or set up on first use has been
    train()
gc.collect()
before = attributes()
with surefoot.auto(on_fault="rollback", directory=None):
    optimizer = train()
    during = changed()
print(json.dumps([during, changed()]))
"""


def test_nothing_else_is_replaced_and_everything_is_put_back():
    output = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, check=True).stdout
    during, after = json.loads(output)
    assert {"__call__", "backward", "_next_data", "update_parameters", "excepthook"} <= set(during) <= NAMES
    assert after == []


def test_the_manual_names_each_patch():
    assert NAMES - set(re.findall(r"\w+", (ROOT / "docs/patches.md").read_text())) == set()
