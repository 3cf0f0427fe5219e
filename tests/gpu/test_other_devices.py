"""Devices that cannot be had here: Apple's MPS, which lacks some kernels, and XLA."""

import math
import re
import sys
from functools import cache
from pathlib import Path

import pytest
import torch
import torch._lazy.ts_backend
import torchgen
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from surefoot import Guard
from tests.devices import every_device
from tests.guard.rigs import FAULTS, Rig, make_batches


@cache
def kernel_table():
    text = (Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml").read_text()
    return {entry.partition("(")[0]: entry for entry in text.split("\n- func: ")[1:]}


def runs_on_mps(name):
    entry = kernel_table().get(name, "")  # the others are generated from one that is listed
    if delegate := re.search(r"structured_delegate: (\S+)", entry):
        return runs_on_mps(delegate[1]) or bool(re.search(r"\bMPS\b[^\n]*:", entry))
    return "dispatch:" not in entry or bool(re.search(r"\b(MPS|Composite\w+)\b[^\n]*:", entry))


class Operations(TorchDispatchMode):
    """Collects the operations on a device, and those that give it float64, which MPS does not have."""

    def __init__(self, device):
        super().__init__()
        self.device, self.names, self.in_float64 = device, set(), set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        tensors = [t for t in torch.utils._pytree.tree_leaves((args, result)) if torch.is_tensor(t)]
        if on_device := [tensor for tensor in tensors if tensor.device.type == self.device]:
            self.names.add(name := op.name().removeprefix("aten::"))
            if self.device != "cpu" and torch.float64 in [tensor.dtype for tensor in on_device]:
                self.in_float64.add(name)
        return result


def test_the_table_is_read_rightly():
    assert [runs_on_mps(name) for name in ("add.Tensor", "cat", "mkldnn_linear")] == [True, True, False]


@every_device
def test_the_guard_uses_only_operations_that_mps_has(device):
    with Operations(device) as plain:
        Rig(device=device, clip="norm").train(make_batches(3))
    batches = make_batches(60, {20 + 3 * index: fault for index, fault in enumerate(FAULTS)})
    batches[50]["weight"][2] = 1e30
    batches[50]["share"][2] = 1e9
    with Operations(device) as guarded:
        rig = Rig(device=device, clip="norm").guarded(on_fault="rollback", directory="incidents").train(batches)
        rig.model.head.weight.data.fill_(math.nan)
        rig.train(batches[:1])
    assert {incident.action for incident in rig.guard.incidents} >= {"skip", "warn", "rollback"}
    assert len(guarded.names - plain.names) > 30
    assert [name for name in guarded.names - plain.names if not runs_on_mps(name)] == []
    assert not guarded.in_float64


@pytest.mark.skipif(sys.platform != "linux", reason="the lazy backend is not in every build")
def test_a_model_on_a_lazy_device_is_refused():
    torch._lazy.ts_backend.init()
    model = nn.Linear(4, 1).to("lazy")
    with pytest.raises(ValueError, match=r"XLA or other lazy tensors \(its parameters are on the device 'lazy'\)"):
        Guard(model, torch.optim.SGD(model.parameters()))
