"""A kernel's failed check is an exception on the CPU, and ends the process on CUDA. No step or replay may meet one."""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributions import Normal
from torch.nn import functional as F
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from surefoot import Guard, TrainingDiverged, all_finite, check_gradients
from tests.devices import every_device

pytestmark = every_device

HEADS = {
    "binary_cross_entropy": lambda h: F.binary_cross_entropy(h.float().sigmoid(), torch.ones_like(h.float())),
    "multinomial": lambda h: h.gather(1, h.float().softmax(1).multinomial(1)).float().mean(),
}


def guard_of(model, **options):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    return optimizer, Guard(model, optimizer, **{"on_fault": "skip", "directory": None} | options)


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def rows(device, *, is_bad):
    x = torch.randn(16, 8)
    x[3] *= not is_bad
    return x.to(device)


@pytest.mark.parametrize("head", HEADS.values(), ids=HEADS)
@pytest.mark.parametrize(("bad_step", "autocast"), [(0, False), (6, True)], ids=["first step", "autocast"])
def test_no_experiment_gives_a_kernel_a_nan(device, head, bad_step, autocast):
    model = nn.Linear(8, 4).to(device)
    optimizer, guard = guard_of(model)
    for x in guard.watch([rows(device, is_bad=step == bad_step) for step in range(8)]):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            h = model(x / x.std(1, keepdim=True))
        update(optimizer, head(h))
    assert [(i.step, i.diagnosis.op, i.diagnosis.samples) for i in guard.incidents] == [(bad_step, "div", [3])]
    assert all_finite(model)


@pytest.mark.parametrize("head", HEADS.values(), ids=HEADS)
def test_nor_does_one_on_damaged_weights(device, head):
    model = nn.Linear(8, 4).to(device)
    optimizer, guard = guard_of(model)
    for _ in range(5):
        update(optimizer, head(model(rows(device, is_bad=False))))
    model.weight.data[0, 0] = math.nan
    with pytest.raises(TrainingDiverged, match="weight already held 1 NaN"):
        update(optimizer, head(model(rows(device, is_bad=False))))
    assert guard.counts["faults"] == 1


def edges(h, batch):
    source, target = batch["edges"]
    return h.index_add(0, target, h[source])


INDEXED = {
    "edges": edges,
    "partners": lambda h, batch: h + h.index_select(0, batch["partner"]),
    "scattered": lambda h, batch: h.scatter_add(0, batch["partner"][:, None].expand_as(h), h),
    "looked up": lambda h, batch: h + F.embedding(batch["partner"], h),
    "placeholders": lambda h, batch: (
        batch["edges"].new_zeros(64).float().masked_scatter(batch["edges"].new_ones(64) > 0, h)
    ),
}


@pytest.mark.parametrize("mix", INDEXED.values(), ids=INDEXED)
def test_the_search_for_samples_gives_no_kernel_an_index_out_of_range(device, mix):
    torch.manual_seed(0)
    model = nn.Linear(8, 4).to(device)
    optimizer, guard = guard_of(model)
    batches = [{"x": rows(device, is_bad=step == 2), "partner": torch.randperm(16).to(device)} for step in range(4)]
    for batch in batches:
        batch["edges"] = torch.randint(16 if mix is edges else 1, (2, 40)).to(device)
    for batch in guard.watch(batches):
        update(optimizer, mix(model(batch["x"] / batch["x"].norm(dim=1, keepdim=True)), batch).square().mean())
    assert [(i.step, i.diagnosis.op, i.diagnosis.samples) for i in guard.incidents] == [(2, "div", [3])]


class OnAnotherThread(nn.Linear):
    def forward(self, x):
        h = super().forward(x / x.norm(dim=1, keepdim=True))
        with ThreadPoolExecutor(1) as pool:
            return h.square().mean() + pool.submit(lambda: h[torch.arange(16, device=h.device)].mean()).result()


def test_nor_one_on_another_thread_where_nothing_is_checked(device):
    model = OnAnotherThread(8, 4).to(device)
    optimizer, guard = guard_of(model)
    for x in guard.watch([rows(device, is_bad=step == 2) for step in range(4)]):
        update(optimizer, model(x))
    assert [(i.step, i.diagnosis.op, i.diagnosis.samples) for i in guard.incidents] == [(2, "div", [3])]


def saves_products(context, op, *args, **kwargs):
    return CheckpointPolicy.MUST_SAVE if "mm" in str(op) or "entropy" in str(op) else CheckpointPolicy.PREFER_RECOMPUTE


CHECKPOINTS = {
    "plain": {"use_reentrant": False},
    "reentrant": {"use_reentrant": True},
    "selective": {"use_reentrant": False, "context_fn": partial(create_selective_checkpoint_contexts, saves_products)},
}


class Checkpointed(nn.Module):
    def __init__(self, head, settings):
        super().__init__()
        self.first, self.second, self.head, self.settings = nn.Linear(8, 8), nn.Linear(8, 4), head, settings

    def forward(self, x):
        return checkpoint(lambda h: self.head(self.second(h)).square(), self.first(x), **self.settings)


@pytest.mark.parametrize("name", CHECKPOINTS)
@pytest.mark.parametrize("head", [*HEADS, "distribution"])
def test_activation_checkpointing_works_in_healthy_steps_and_in_skipped_ones(device, head, name):
    def train(bad_steps, *, guarded):
        torch.manual_seed(0)
        loss = HEADS.get(head, lambda h: Normal(h, 1.0).log_prob(torch.zeros_like(h)).mean())
        model = Checkpointed(loss, CHECKPOINTS[name]).to(device)
        optimizer, guard = guard_of(model)
        batches = [rows(device, is_bad=False) for _ in range(3)]
        batches[1:1] = [batches[0] * math.nan] * bad_steps
        for x in guard.watch(batches) if guarded else guard.close() or batches:
            update(optimizer, model(x))
        return [parameter.tolist() for parameter in model.parameters()], guard.counts["skips"]

    expected, _ = train(0, guarded=False)
    assert train(0, guarded=True) == (expected, 0)
    assert train(1, guarded=True) == (expected, 1)


def test_a_gradient_check_does_not_move_a_probability_past_its_range(device):
    model = nn.ParameterList([torch.tensor([1e-7, 0.5, 1 - 1e-7], device=device)])
    assert check_gradients(
        model, torch.tensor([0.0, 1, 1], device=device), lambda m, y: F.binary_cross_entropy(m[0], y)
    )
