import math

import pytest
import torch

from surefoot import all_finite
from surefoot._tensors.scan import largest_magnitude
from tests.guard.rigs import FAULTS, Rig, line_of, make_batches, without

pytestmark = pytest.mark.gpu

SETTINGS = {
    "float32": {},
    "fused": {"make_optimizer": lambda parameters: torch.optim.AdamW(parameters, lr=0.01, fused=True)},
    "bfloat16": {"autocast": torch.bfloat16, "clip": "norm"},
    "scaled float16": {"autocast": torch.float16, "scale": 8.0},
}


def state_with_generator(rig):
    return rig.state(), torch.cuda.get_rng_state().tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.complex64])
def test_the_scan_is_exact(dtype):
    tensors = [torch.full((size,), 60000.0, dtype=dtype, device="cuda") for size in (0, 1, 100_000)]
    assert all_finite(tensors)
    for value in (math.inf, -math.inf, math.nan):
        for place in (0, 54_321, -1):
            tensors[-1].fill_(60000.0)[place] = value
            assert not all_finite(tensors)
            assert dtype.is_complex or not largest_magnitude(tensors[-1]).isfinite()


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("fault", [None, *FAULTS])
def test_a_skip_restores_everything_and_the_devices_generator(name, fault):
    if name == "scaled float16" and fault in ("backward", "infinite_gradient"):
        pytest.skip("a scaler takes this for a routine overflow")
    faults = {3: fault} if fault else {}
    batches = make_batches(7, faults)
    expected = state_with_generator(Rig(device="cuda", **SETTINGS[name]).train(without(batches, faults)))
    rig = Rig(device="cuda", **SETTINGS[name]).guarded().train(batches)
    assert [incident.step for incident in rig.guard.incidents] == list(faults)
    assert state_with_generator(rig) == expected


def test_a_backward_fault_is_traced_across_the_devices_thread():
    rig = Rig(device="cuda").guarded().train(make_batches(2, {1: "backward"}))
    assert rig.guard.incidents[0].diagnosis.lineno == line_of("backward culprit")


def test_a_rollback_restores_the_device():
    expected = state_with_generator(Rig(device="cuda").train(make_batches(20)))
    rig = Rig(device="cuda").guarded(on_fault="rollback", snapshot_every=20).train(make_batches(35))
    rig.model.head.weight.data.fill_(math.nan)
    assert state_with_generator(rig.train(make_batches(1))) == expected
