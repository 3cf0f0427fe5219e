import math
import warnings

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

from surefoot import Guard, all_finite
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
    tensors[-1][-1] = math.inf
    assert not all_finite(tensors)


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


def warmed_up_step(layers, optimizer_type, *, guarded):
    blocks = [module for _ in range(layers) for module in (nn.Linear(16, 16), nn.BatchNorm1d(16))]
    model, x = nn.Sequential(*blocks).cuda(), torch.randn(8, 16, device="cuda")
    optimizer = optimizer_type(model.parameters(), lr=1e-4)
    guard = Guard(model, optimizer, directory=None) if guarded else None

    def step():
        for batch in guard.watch([x]) if guard else [x]:
            optimizer.zero_grad()
            loss = model(batch).square().mean()
            if guard:
                guard.observe(loss)
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()

    for _ in range(5):
        step()
    return step


def syncs_of(step):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


def launches_of(step):
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as recorded:
        step()
    return sum("LaunchKernel" in event.name or "Memcpy" in event.name for event in recorded.events())


def added(count, layers, optimizer_type):
    with_guard, without_guard = (warmed_up_step(layers, optimizer_type, guarded=guarded) for guarded in (True, False))
    return count(with_guard) - count(without_guard)


@pytest.mark.parametrize("layers", [2, 40])
@pytest.mark.parametrize(("optimizer_type", "syncs"), [(torch.optim.AdamW, 1), (torch.optim.RMSprop, 2)])
def test_a_healthy_step_syncs_once_or_twice(layers, optimizer_type, syncs):
    assert added(syncs_of, layers, optimizer_type) == syncs


def test_no_kernel_is_launched_per_tensor():
    small, large = (added(launches_of, layers, torch.optim.AdamW) for layers in (2, 42))
    assert small > 0
    assert large - small < 40  # for 160 more parameters and 120 more buffers; one launch takes about 100 tensors
