"""Models and optimizers that are not made of ordinary tensors train as they do without the guard."""

import math

import pytest
import torch
from torch import nn

from surefoot import Guard


def layers():
    return nn.Sequential(nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64)), nn.Linear(64, 64))


def with_first_layer(change):
    model = layers()
    model[0] = change(model[0])
    return model, torch.optim.AdamW(model[1].parameters())


def offloaded(module):
    return pytest.importorskip("accelerate").cpu_offload(
        module.requires_grad_(False).eval(), "cpu", offload_buffers=True
    )


def quantized(module):
    quantization = pytest.importorskip("torchao.quantization")
    quantization.quantize_(module, quantization.Int8WeightOnlyConfig())
    return module.requires_grad_(False)


def low_bit(name):
    model = layers()
    return model, getattr(pytest.importorskip("torchao.optim"), name)(model.parameters())


class CachedMask(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.length = inner, 0
        self.register_buffer("mask", torch.empty(0, 0))

    def forward(self, x):
        if len(x) > self.length:
            self.length, self.mask = len(x), torch.full((len(x), len(x)), -math.inf).triu(1)
        return (self.inner(x) @ x.T + self.mask[: len(x), : len(x)]).softmax(-1) @ x


BUILDERS = {
    "scripted": lambda: with_first_layer(torch.jit.script),
    "traced": lambda: with_first_layer(lambda module: torch.jit.trace(module, torch.randn(4, 64))),
    "cached mask": lambda: with_first_layer(CachedMask),
    "offloaded": lambda: with_first_layer(offloaded),
    "int8 weights": lambda: with_first_layer(quantized),
    "8-bit AdamW": lambda: low_bit("AdamW8bit"),
    "4-bit AdamW": lambda: low_bit("AdamW4bit"),
    "fp8 AdamW": lambda: low_bit("AdamWFp8"),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("on_fault", ["skip", "rollback"])
@pytest.mark.parametrize("name", BUILDERS)
def test_it_ends_as_a_run_that_never_saw_the_bad_batch(name, on_fault):
    def train(guarded):
        torch.manual_seed(0)
        model, optimizer = BUILDERS[name]()
        batches = [torch.randn(size, 64) for size in (4, 6, 8, 8)]
        if guarded:
            guard = Guard(model, optimizer, on_fault=on_fault)
            batches = guard.watch([*batches[:2], torch.full((8, 64), math.nan), *batches[2:]])
        for batch in batches:
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
        if guarded:
            guard.close()
            assert [(incident.step, incident.diagnosis.phase) for incident in guard.incidents] == [(2, "input")]
        return model(torch.ones(3, 64).tril()).tolist()

    with torch.compiler.set_stance("force_eager"):  # torchao compiles its updates, which takes minutes
        assert train(guarded=True) == train(guarded=False)
