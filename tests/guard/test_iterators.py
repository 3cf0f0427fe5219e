"""A replay takes no item that the run would have got, whatever the iterator and wherever it is held."""

import io
import itertools
import math
import queue
import sys
import threading
from collections import deque
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import surefoot
from surefoot import Guard

SOURCE = None


def forever(loader):
    while True:
        yield from loader


class Prefetcher:
    def __init__(self):
        self.items = queue.SimpleQueue()
        for number in range(50):
            self.items.put(number)

    def __next__(self):
        return self.items.get()


ITERATORS = {
    "range": lambda: iter(range(50)),
    "cycle": lambda: itertools.cycle([1, 2, 3, 4, 5, 6, 7]),
    "generator": lambda: (number for number in range(50)),
    "generator that draws": lambda: (torch.rand(()) for _ in range(50)),
    "loader": lambda: iter(DataLoader(range(50), shuffle=True)),
    "generator over a loader": lambda: forever(DataLoader(range(5), shuffle=True)),
    "file": lambda: io.BufferedReader(io.BytesIO(b"1\n2\n3\n4\n5\n6\n7\n" * 8)),
    "own class": Prefetcher,
}


class Helper:
    shared = None

    def from_class(self):
        return next(self.shared)

    def from_global(self):
        return next(SOURCE)


class Slotted:
    __slots__ = ("source",)

    def __call__(self):
        return next(self.source)


def in_slot(source, _):
    (helper := Slotted()).source = source
    return helper


def far_away(source, _):
    for _ in range(8):
        source = SimpleNamespace(inner=source)
    return lambda: next(source.inner.inner.inner.inner.inner.inner.inner.inner)


def forgiving(source, _):
    def take():
        try:
            return next(source)
        except Exception:
            return 0

    return take


PLACES = {
    "closure": lambda source, _: lambda: next(source),
    "dict": lambda source, _: partial(lambda table: next(table["a"]), {"a": source}),
    "deque": lambda source, _: partial(lambda items: next(items[0]), deque([source])),
    "tuple in a partial": lambda source, _: partial(lambda pair: next(pair[1]), (None, source)),
    "bound method": lambda source, _: source.__next__,
    "default": lambda source, _: lambda source=source: next(source),
    "loop": lambda source, _: lambda: [*itertools.islice(source, 1)].pop(),
    "class": lambda source, patch: patch.setattr(Helper, "shared", source) or Helper().from_class,
    "global": lambda source, patch: patch.setattr(sys.modules[__name__], "SOURCE", source) or Helper().from_global,
    "slot": in_slot,
    "far away": far_away,
    "handler": forgiving,
}


class Scaled(nn.Linear):
    def __init__(self, take):
        super().__init__(4, 4)
        self.take = take

    def forward(self, x, source=None):
        return super().forward(x) * (1 + float(next(source) if source else self.take()) / 50)


def train(build, *, is_guarded, **options):
    """Return the weights and the next item, and the guard. Two steps have a NaN, and are left out in either case."""
    batches = torch.randn(8, 8, 4, generator=torch.manual_seed(0))
    batches[[3, 5], 2, 0] = math.nan
    model, *arguments = build()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    guard = Guard(model, optimizer, on_fault="skip", directory=None, **options) if is_guarded else None
    for x in batches:
        optimizer.zero_grad()
        model(x, *arguments).square().mean().backward()
        if guard or x.isfinite().all():
            optimizer.step()
    if guard:
        guard.close()
    return (model.weight.tolist(), float(next(*arguments) if arguments else model.take())), guard


def assert_no_trace(build, caplog, **options):
    result, guard = train(build, is_guarded=True, **options)
    assert result == train(build, is_guarded=False)[0]
    assert guard.counts["skips"] == 2
    assert "could not be diagnosed" not in caplog.text


@pytest.mark.parametrize("kind", ITERATORS)
def test_any_iterator(kind, caplog):
    assert_no_trace(lambda: [Scaled(PLACES["closure"](ITERATORS[kind](), None))], caplog)


@pytest.mark.parametrize("place", PLACES)
def test_any_place(place, monkeypatch, caplog):
    build = lambda: [Scaled(PLACES[place](ITERATORS["loader"](), monkeypatch))]  # noqa: E731
    assert_no_trace(build, caplog, drop_samples=True)


def test_an_argument_of_the_model(caplog):
    assert_no_trace(lambda: [Scaled(None), iter(range(1, 50))], caplog)


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("hook", ["register_forward_hook", "register_full_backward_pre_hook", "weight"])
def test_a_hook(hook, caplog):
    def build():
        source, model = ITERATORS["loader"](), Scaled(None)
        register = model.weight.register_hook if hook == "weight" else getattr(model, hook)
        register(lambda *_: [next(source), None][1])
        model.take = lambda: next(source)
        return [model]

    assert_no_trace(build, caplog)


@pytest.mark.parametrize("wrap", [lambda source: source, lambda source: (item for item in source)])
def test_an_iterator_that_the_loop_also_uses_is_not_read_ahead(wrap):
    source = iter(range(50))
    model = Scaled(PLACES["closure"](wrap(source), None))
    optimizer = torch.optim.SGD(model.parameters())
    with Guard(model, optimizer, on_fault="skip", directory=None):
        model(torch.full((8, 4), math.nan)).sum().backward()
        optimizer.step()
    assert next(source) == 1


@pytest.mark.parametrize("kind", ["range", "cycle", "generator"])
def test_samples_are_dropped_beside_an_iterator_over_fixed_numbers(kind):
    def build():
        return [Scaled(PLACES["closure"](ITERATORS[kind](), None))]

    (_, item), guard = train(build, is_guarded=True, drop_samples=True)
    assert (guard.counts["dropped_samples"], item) == (2, train(build, is_guarded=False)[0][1])


def test_an_iterator_that_the_step_does_not_use_costs_no_replay():
    model = Scaled(lambda: 1)
    model.batches = batches = ITERATORS["loader"]()
    _, guard = train(lambda: [model], is_guarded=True, drop_samples=True)
    assert (guard.counts["dropped_samples"], model.batches) == (2, batches)


def test_another_thread_gets_its_items_during_a_replay():
    def take():
        (thread := threading.Thread(target=lambda: print(next(source), file=printed))).start()
        thread.join()
        return 0

    source, printed = iter(range(500)), io.StringIO()
    train(lambda: [Scaled(take)], is_guarded=True)
    items = list(map(int, printed.getvalue().split()))
    assert items == list(range(len(items)))
    assert len(items) > 9


def test_diagnose_runs_all_the_same_and_reads_the_models_generator_ahead():
    model = Scaled(PLACES["closure"](ITERATORS["generator over a loader"](), None))
    items = {int(model.take())}
    assert surefoot.diagnose(model, torch.full((2, 4), math.nan), lambda model, x: model(x).sum()).phase == "input"
    assert items | {int(model.take()) for _ in range(4)} == set(range(5))
