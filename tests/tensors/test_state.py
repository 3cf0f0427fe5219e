import math
import random
from collections import namedtuple
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from transformers import BatchEncoding

from surefoot._state.buffers import SavedBuffers
from surefoot._state.rng import RNGState
from surefoot._tensors.trees import clone_tree, leaves


def draw():
    return torch.rand(()).item(), random.gauss(), np.random.normal()


@pytest.mark.parametrize("earlier_draws", [0, 1, 2])
def test_random_state_survives_storage(earlier_draws):
    for _ in range(earlier_draws):
        RNGState.capture()
        draw()
    stored = RNGState.capture().to_tensors()
    expected = draw(), draw()
    RNGState.from_tensors(stored).restore()
    assert (draw(), draw()) == expected


@dataclass(frozen=True)
class Frozen:
    x: torch.Tensor


class ReadOnly(Mapping):
    def __init__(self, **items):
        self._items = items

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


@pytest.mark.parametrize(
    "wrap", [Frozen, namedtuple("One", "x"), lambda x: BatchEncoding({"x": x}), lambda x: ReadOnly(x=x)]
)
def test_a_cloned_tree_keeps_its_type_and_shares_nothing(wrap):
    tensor = torch.zeros(2)
    tree = wrap(tensor)
    twin = clone_tree(tree)
    dict(leaves(twin))["x"].add_(1)
    assert type(twin) is type(tree)
    assert dict(leaves(tree))["x"] is tensor
    assert tensor.tolist() == [0, 0]


def test_buffers_come_back_when_written_replaced_resized_or_first_set():
    module = nn.Module()
    for name in ("written", "replaced", "resized"):
        module.register_buffer(name, torch.ones(2))
    module.register_buffer("expanded", torch.ones(1).expand(2))
    module.register_buffer("unset", None)
    saved = SavedBuffers(module)
    saved.save()
    module.written.fill_(math.nan)
    module.replaced = module.unset = torch.zeros(5)
    module.resized.resize_(7).zero_()
    assert [name for name, _ in saved.newly_nonfinite()] == ["written"]
    saved.restore()
    assert [buffer.tolist() for buffer in module.buffers()] == [[1, 1]] * 4


def test_a_buffer_is_watched_from_the_moment_it_is_finite():
    module = nn.Module()
    module.register_buffer("low", torch.tensor(math.inf))
    saved = SavedBuffers(module)
    verdicts = []
    for value in (math.inf, 3e38, 1.0, math.nan):
        saved.save()
        module.low.fill_(value)
        verdicts.append(math.isfinite(saved.suspicion()))
    assert verdicts == [True, True, True, False]
