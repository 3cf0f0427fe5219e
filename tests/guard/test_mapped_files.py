"""A file can be unmapped as soon as the program itself has let go of it."""

import gc
import math
import mmap

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from surefoot import Guard

ROWS = 8


def array(memory):
    return np.frombuffer(memory, np.float32).reshape(-1, 4)


def tensor(memory):
    return torch.from_numpy(array(memory))


def sliced(data):
    return (data[start : start + ROWS] for start in range(0, 8 * ROWS, ROWS))


BATCHES = {
    "slices": lambda memory: sliced(tensor(memory)),
    "indices": lambda memory: (tensor(memory)[rows] for rows in torch.arange(8 * ROWS).split(ROWS)),
    "split": lambda memory: tensor(memory)[: 8 * ROWS].split(ROWS),
    "columns": lambda memory: (x[:, :4] for x in sliced(tensor(memory))),
    "from_numpy": lambda memory: map(torch.from_numpy, sliced(array(memory))),
    "as_tensor": lambda memory: sliced(torch.as_tensor(array(memory))),
    "frombuffer": lambda memory: sliced(torch.frombuffer(memory, dtype=torch.float32).view(-1, 4)),
    "memoryview": lambda memory: sliced(torch.asarray(memoryview(memory), dtype=torch.float32).view(-1, 4)),
    "loader": lambda memory: DataLoader(list(sliced(tensor(memory))), batch_size=None),
}


@pytest.fixture
def run():
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def train(batches):
        for x in batches:
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

    gc.disable()  # the program cannot count on a collection
    with Guard(model, optimizer, on_fault="skip", directory=None) as guard:
        yield guard, model, train
    gc.enable()


@pytest.fixture
def mapped(tmp_path):
    def open_file(rows=8 * ROWS):
        values = torch.rand(rows, 4)
        values[3 * ROWS + 2, 0] = math.nan
        values.numpy().tofile(tmp_path / "rows.bin")
        with (tmp_path / "rows.bin").open("r+b") as file:
            return mmap.mmap(file.fileno(), 0)

    return open_file


@pytest.mark.parametrize("watches", [False, True])
@pytest.mark.parametrize("name", BATCHES)
def test_a_file_is_closed_between_steps(name, watches, run, mapped):
    guard, _, train = run
    for _ in range(2):
        with mapped() as memory:
            train(guard.watch(BATCHES[name](memory)) if watches else BATCHES[name](memory))
    assert guard.counts["skips"] == 2
    assert guard.incidents[0].diagnosis.samples == [2]


def test_a_file_is_closed_before_its_batch_is_used(run, mapped):
    guard, _, train = run
    with mapped() as memory:
        x = tensor(memory)[torch.arange(3 * ROWS, 4 * ROWS)]
    train([x])
    assert guard.incidents[0].diagnosis.samples == [2]


def test_a_batch_that_is_too_large_to_be_copied_otherwise(run, mapped):
    guard, model, train = run
    with mapped(rows=300_000) as memory:
        train([tensor(memory)[100:]])
        with torch.no_grad():
            model(tensor(memory)[100:])
    assert (memory.closed, guard.counts["skips"]) == (True, 0)


def test_a_loop_that_is_handed_views_of_the_bytes(run, mapped):
    guard, _, train = run
    with mapped() as memory:
        views = (memoryview(memory)[start : start + 16 * ROWS] for start in range(0, len(memory), 16 * ROWS))
        train(map(tensor, guard.watch(views)))
    assert guard.counts["skips"] == 1
