import gc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import surefoot
from surefoot._checks.updates import last_updates, misfit
from surefoot._stats.layers import LayerMonitor, layer_history


def sampled(named, samples=1):
    monitor = LayerMonitor(1, torch.device("cpu"))
    monitor.follow(named)
    for step in range(samples):
        monitor.add(step, monitor.measure().tolist(), None)
    return monitor


def test_norms_are_right_for_every_kind_of_parameter():
    named = {
        "half": torch.full((300, 300), 300.0).half(),
        "double": torch.tensor([3.0, 4.0]).double(),
        "complex": torch.tensor([3 + 4j]),
        "transposed": torch.ones(4, 9).T,
        "empty": torch.ones(0),
        "scalar": torch.tensor(-2.0),
    }
    named["transposed"].grad = torch.eye(9, 4).to_sparse()
    (sample,) = sampled(named).samples
    np.testing.assert_allclose(sample.weight_norm, [90000, 5, 5, 6, 0, 2], rtol=1e-3)
    np.testing.assert_allclose(sample.grad_norm, [0, 0, 0, 2, 0, 0])


@pytest.mark.parametrize("blocks", [3, 30, 200])
def test_the_record_is_bounded_and_keeps_the_blocks_apart(blocks):
    named = {f"body.{block}.{part}.weight": torch.ones(1) for block in range(blocks) for part in ("attention", "mlp")}
    record = layer_history([sampled(named, samples=100)])
    assert len(record.steps) == 96
    assert min(blocks, 24) <= len(record.layers) <= 48
    assert sum(series[0] ** 2 for series in record.weight_norms) == pytest.approx(2 * blocks)
    assert record.grad_norms[0][0] is None


OPTIMIZERS = [
    lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9),
    lambda p: torch.optim.Adam(p, lr=0.1),
    lambda p: torch.optim.AdamW(p, lr=0.1, betas=(0.9, 0.95), weight_decay=0, amsgrad=True),
    lambda p: torch.optim.Adamax(p, lr=0.1),
]


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.sampled_from(OPTIMIZERS), st.lists(st.integers(-6, 4), min_size=1, max_size=12))
def test_the_state_gives_the_last_update_and_fits_whatever_the_gradients_were(make, exponents):
    generator = torch.Generator().manual_seed(0)
    parameter = nn.Parameter(torch.zeros(4, 3))
    optimizer, norms = make([parameter]), []
    for exponent in exponents:
        parameter.data.zero_()
        parameter.grad = torch.randn(4, 3, generator=generator) * 10.0**exponent
        norms.append(parameter.grad.norm().item())
        optimizer.step()
    update = next(last_updates(optimizer, [0.1]))[1]()
    torch.testing.assert_close(update, parameter.detach(), rtol=1e-3, atol=1e-12)
    assert misfit(optimizer, max(norms)) is None


def test_memory_does_not_grow_with_the_run():
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    counts = []
    with surefoot.Guard(model, optimizer, directory=None):
        for step in range(451):
            optimizer.zero_grad()
            (model(torch.randn(8, 4)) - torch.randn(8, 1)).square().mean().backward()
            optimizer.step()
            if step in (150, 450):
                gc.collect()
                counts.append(sum(type(found) is torch.Tensor for found in gc.get_objects()))
    assert counts[1] <= counts[0] + 4
