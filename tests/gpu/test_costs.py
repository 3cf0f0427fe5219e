"""Syncs, kernels and device memory, which unlike time are the same on every run."""

import math
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import AdamW

from surefoot import Guard, all_finite
from tests.devices import counted_syncs, kernels_of, syncs_of
from tests.gpu.costs import BAD_SAMPLE, Training, costs

pytestmark = pytest.mark.gpu


class Block(nn.Module):
    def __init__(self, base=None, mask_size=0):
        super().__init__()
        self.linear, self.norm, self.base = nn.Linear(16, 16), nn.BatchNorm1d(16), base
        self.register_buffer("mask", torch.full((mask_size, mask_size), -math.inf).triu(1))

    def forward(self, x):
        return x + 0.1 * self.norm(self.linear(x)) + (0.1 * self.base(x.half()).float() if self.base else 0)


def with_tensor_rates(model):
    groups = [{"params": block.parameters(), "lr": torch.tensor(1e-4, device="cuda")} for block in model]
    return AdamW(groups, fused=True, capturable=True)


class PagedAdam(torch.optim.Optimizer):
    """Has the module and the state of bitsandbytes' optimizer, whose kernels need a real GPU. No one may read it."""

    __module__ = "bitsandbytes.optim.adamw"

    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 1e-4})
        for parameter in model.parameters():
            self.state[parameter] = {"step": 0, "state1": torch.full(parameter.shape, math.nan, device="cpu")}
            self.state[parameter]["state1"].is_paged = True

    def step(self):
        pass


SETTINGS = {
    "plain": {},
    "fused": {"make_optimizer": lambda model: AdamW(model.parameters(), lr=1e-4, fused=True)},
    "accumulation": {"accumulate": 3},
    "masks": {"make_block": partial(Block, mask_size=64)},
    "scaler": {"scale": 2.0**10},
    "huge scale, fused": {"scale": 2.0**66, "make_optimizer": lambda m: AdamW(m.parameters(), lr=1e-4, fused=True)},
    "frozen fp16 base": {"make_block": lambda: Block(nn.Linear(16, 16).half().requires_grad_(False))},
    "tensor learning rates": {"make_optimizer": with_tensor_rates},
    "paged state": {"make_optimizer": PagedAdam},
}


def counts_by_step(count, blocks, *, guarded, make_block=Block, make_optimizer=None, accumulate=1, scale=None):
    """Return a count for steps 2 to 11, of which 2, 3, 5, 7 and 10 are sampled for the layer history."""
    torch.manual_seed(0)
    model = nn.Sequential(*(make_block() for _ in range(blocks))).cuda()
    optimizer = make_optimizer(model) if make_optimizer else AdamW(model.parameters(), lr=1e-4)
    scaler = torch.amp.GradScaler("cuda", init_scale=scale or 1, enabled=bool(scale))
    batches = list(torch.randn(accumulate, 8, 16, device="cuda"))

    def step():
        for index, x in enumerate(guard.watch(batches) if guard else batches):
            scaler.scale(model(x).square().mean()).backward()
            if index == accumulate - 1:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()

    with Guard(model, optimizer, directory=None) if guarded else nullcontext() as guard:
        return [count(step) for _ in range(12)][2:]


def added(count, blocks, settings):
    with_guard, without = (counts_by_step(count, blocks, guarded=guarded, **settings) for guarded in (True, False))
    return [ours - plain for ours, plain in zip(with_guard, without, strict=True)]


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_a_healthy_step_syncs_once(settings):
    assert added(syncs_of, 8, settings) == [1] * 10


def test_an_update_whose_result_must_be_scanned_syncs_twice():
    assert added(syncs_of, 8, {"make_optimizer": lambda m: torch.optim.RMSprop(m.parameters(), lr=1e-4)}) == [2] * 10


@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_no_kernel_is_launched_per_tensor(settings):
    small, large = added(kernels_of, 2, settings), added(kernels_of, 42, settings)
    assert min(small) > 0
    # There are 160 more parameters and 160 more buffers. One launch on a GPU takes about 100 tensors.
    assert max(more - fewer for more, fewer in zip(large, small, strict=True)) < 40


def test_all_finite_syncs_once_however_large_the_values():
    tensors = [torch.full((9,), 3e38, device="cuda"), torch.full((5000,), 6e4, dtype=torch.float16, device="cuda")] * 20
    with counted_syncs() as syncs:
        assert all_finite(tensors)
    assert syncs.total() == 1


#: Its weights are too large to be copied at each sample, and take about as much memory as its activations.
MEDIUM = {"layers": 2, "width": 256, "batch_size": 8, "length": 16, "autocast": None}


@pytest.mark.parametrize("fault", ["input", "forward", "backward"])
def test_a_fault_needs_a_tenth_more_memory_at_most(fault):
    (*_, plain), _ = costs([None] * 3, guard=None, **MEDIUM)
    found, incidents = costs([None] * 3 + [fault], guard={}, **MEDIUM)
    assert [incident.diagnosis.samples for incident in incidents] == [[BAD_SAMPLE]]
    assert max(cost.peak_bytes for cost in found) <= 1.1 * plain.peak_bytes


@pytest.mark.parametrize("fault", ["forward", "backward"])
def test_a_fault_in_twelve_layers_needs_a_few_hundred_syncs(fault):
    (*_, cost), incidents = costs([None] * 2 + [fault], guard={}, width=8, length=8, batch_size=4)
    assert [incident.diagnosis.samples for incident in incidents] == [[BAD_SAMPLE]]
    assert cost.syncs.total() < 400, cost.syncs


def test_of_batches_that_arrive_on_the_device_only_the_last_is_kept():
    model, batch_bytes = nn.Linear(2048, 1).cuda(), 1024 * 2048 * 4
    model(torch.ones(1024, 2048, device="cuda")).sum().backward()  # cuBLAS allocates its workspace
    optimizer, before = torch.optim.SGD(model.parameters(), lr=1e-5), torch.cuda.memory_allocated()
    with Guard(model, optimizer, directory=None) as guard:
        for x in guard.watch(torch.randn(1024, 2048, device="cuda") for _ in range(12)):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
        del x
        assert torch.cuda.memory_allocated() - before < 1.5 * batch_bytes


def test_a_replay_that_runs_out_of_memory_does_no_harm(caplog):
    def exhaust(*_):
        if training.guarded.replaying:
            torch.empty(2**40, device="cuda")

    total = torch.cuda.get_device_properties().total_memory
    with Training(guard={}, layers=1) as training:
        training.model.register_forward_pre_hook(exhaust)
        torch.cuda.set_per_process_memory_fraction(min(2**33 / total, 1.0))
        try:
            for fault in (None, None, "forward", None):
                training.step(fault)
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        assert [(incident.step, incident.action) for incident in training.guarded.incidents] == [(2, "skip")]
        assert all_finite(training.model)
    assert "too little free memory" in caplog.text
    assert "Traceback" not in caplog.text
