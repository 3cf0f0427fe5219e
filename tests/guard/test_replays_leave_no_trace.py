"""After a skipped step, whatever the model and its hooks have touched is as the loop left it."""

import copy
import io
import math
import operator
import pickle
import random
import signal
import threading
from collections import Counter, UserDict, deque
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from surefoot import Guard

SEEN = []
NOISE = np.random.default_rng(0)
CALLS = 0


class Meter:
    __slots__ = ("count",)

    def __init__(self):
        self.count = 0


class Tracker:
    def __init__(self):
        self.meter, self.totals, self.sizes = Meter(), np.zeros(2), Counter()

    def __call__(self, module, args, output):
        self.meter.count += 1
        self.totals += 1
        self.sizes[len(output)] += 1


class Layer(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.recent, self.tracker = deque(maxlen=50), Tracker()
        self.helpers = SimpleNamespace(
            generators=[np.random.default_rng(0), np.random.RandomState(0), random.Random(0)]
        )
        self.weight.uses = 0

    def forward(self, x):
        self.recent.append(len(x))
        self.weight.uses += 1
        self.tracker(self, (), x)
        draws = [generator.random() for generator in (*self.helpers.generators, NOISE)]
        return super().forward(x) + sum(draws)


def fill_global(*_):
    global CALLS
    CALLS += 1
    SEEN.append(None)


def train(model, *, is_guarded, steps=6, after=lambda: None):
    """The step with a NaN runs its passes in either case, and is left out of the weights in either case."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    guard = Guard(model, optimizer, on_fault="skip", directory=None) if is_guarded else None
    batches = torch.randn(steps, 8, 4, generator=torch.Generator().manual_seed(0))
    batches[4, 3, 0] = math.nan
    for step, x in enumerate(batches):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        if guard or step != 4:
            optimizer.step()
        after()
    if guard:
        guard.close()
        assert guard.incidents[0].diagnosis.samples == [3]  # so it was replayed


def test_objects_that_modules_and_hooks_hold():
    def state(is_guarded):
        global CALLS
        CALLS, NOISE.bit_generator.state = SEEN.clear() or 0, np.random.default_rng(0).bit_generator.state
        torch.manual_seed(0)
        model, outputs, tracker, count = Layer(), {}, Tracker(), 0

        def close_over(gradient):
            nonlocal count
            count += 1

        model.register_forward_hook(lambda *_: outputs.update({len(outputs): None}))
        model.register_forward_hook(tracker)
        model.register_forward_pre_hook(fill_global)
        model.bias.register_hook(close_over)
        train(model, is_guarded=is_guarded)
        trackers = [(each.meter.count, each.totals.tolist(), each.sizes) for each in (model.tracker, tracker)]
        generators = pickle.dumps([model.helpers.generators, NOISE])
        return (
            model.weight.tolist(),
            model.weight.uses,
            model.recent,
            trackers,
            generators,
            outputs,
            count,
            CALLS,
            SEEN[:],
        )

    assert state(True) == state(False)


class Calling(nn.Linear):
    def __init__(self, held, act):
        super().__init__(4, 4)
        self.held, self.act = held, act

    def forward(self, x):
        self.act(self.held)
        return super().forward(x)


def test_what_another_thread_writes_during_a_replay_is_kept():
    def collect(held):
        pool.submit(held.items.append, None).result()
        print(end=".", file=printed)

    with ThreadPoolExecutor(1) as pool, io.StringIO() as printed:
        train(model := Calling(SimpleNamespace(items=[]), collect), is_guarded=True)
        assert len(model.held.items) == len(printed.getvalue()) > 6


def test_what_a_signal_handler_writes_during_a_replay_is_kept():
    def send(_):
        print(end=".", file=printed)
        signal.raise_signal(signal.SIGUSR1)

    model, printed = Calling(SimpleNamespace(signals=[]), send), io.StringIO()
    before = signal.signal(signal.SIGUSR1, lambda number, _: model.held.signals.append(number))
    try:
        train(model, is_guarded=True)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert len(model.held.signals) == len(printed.getvalue()) > 6


def test_a_replay_takes_no_item_from_an_iterator_that_a_module_holds():
    model = Calling((number for number in range(8)), next)
    model.unused = unused = iter(range(3))
    train(model, is_guarded=True)
    assert list(model.held) == [6, 7]
    assert model.unused is unused


class Accumulating(dict):
    def __setitem__(self, key, value):
        super().__setitem__(key, (*self.get(key, ()), value))


class Rotating:
    def __init__(self):
        self.file = io.StringIO()

    def __setitem__(self, key, value):
        self.file.write(key)
        self.file.close()
        self.file = io.StringIO()


class Strict:
    __slots__ = ("unset",)

    def __getattr__(self, name):
        raise KeyError(name)


@pytest.mark.parametrize(
    ("kind", "read", "expected"),
    [(Accumulating, dict, {"key": (1,) * 6}), (UserDict, dict, {"key": 1}), (Rotating, lambda x: x.file.closed, False)],
)
def test_an_object_with_rules_of_its_own_stays_usable(kind, read, expected):
    model = Calling(kind(), lambda held: operator.setitem(held, "key", 1))
    model.strict = Strict()
    train(model, is_guarded=True)
    assert read(model.held) == expected


def test_a_replay_never_writes_to_a_live_parameter():
    """Another thread may save the model at any moment."""
    seen = deque()
    look = seen.append  # out of the replay's reach, which would undo it

    class Shrinking(nn.Linear):
        def forward(self, x):
            with torch.no_grad():
                self.weight.mul_(0.5)
            look((guards[0].replaying, live.tolist(), self.weight.sum().item()))
            return super().forward(x)

    model = Shrinking(4, 4)
    live, optimizer = model.weight.detach().numpy(), torch.optim.SGD(model.parameters())
    guards = [Guard(model, optimizer, on_fault="skip", directory=None)]
    model(torch.full((8, 4), math.nan)).sum().backward()
    optimizer.step()
    (_, weights, total), *replays = seen
    assert replays
    assert all(each == (True, weights, pytest.approx(total / 2)) for each in replays)


def test_no_generator_is_set_back_under_another_thread():
    """The thread draws in the middle of every forward pass, a replay's too, and must never get a number twice."""
    wanted, done, draws = threading.Semaphore(0), threading.Semaphore(0), []

    def draw():
        while wanted.acquire(timeout=30) and not is_over:
            draws.append((random.random(), np.random.rand(), torch.rand(()).item()))
            done.release()

    class Waits(nn.Module):
        def forward(self, x):
            wanted.release()
            done.acquire()
            return x

    is_over, thread = False, threading.Thread(target=draw)
    thread.start()
    try:
        train(nn.Sequential(nn.Linear(4, 4), nn.Dropout(), Waits(), nn.Linear(4, 1)), is_guarded=True)
    finally:
        is_over = True
        wanted.release()
        thread.join()
    assert len(draws) > 6
    assert [len(set(column)) for column in zip(*draws, strict=True)] == [len(draws)] * 3


def test_beside_an_idle_thread_a_replay_has_the_steps_dropout_and_draws_nothing():
    class DividesByDropout(nn.Linear):
        def forward(self, x):
            return super().forward(x) / nn.functional.dropout(torch.ones(len(x), 1), 0.01)

    def run(is_guarded):
        torch.manual_seed(0)
        model = DividesByDropout(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        guard = is_guarded and Guard(model, optimizer, on_fault="skip", directory=None)
        for _ in range(30):
            optimizer.zero_grad()
            model(torch.ones(8, 4)).sum().backward()
            optimizer.step()
        return torch.rand(()), guard and {incident.diagnosis.op for incident in guard.incidents}

    done = threading.Event()
    (thread := threading.Thread(target=lambda: done.wait())).start()
    try:
        assert run(True) == (run(False)[0], {"div"})
    finally:
        done.set()
        thread.join()


def test_a_context_that_was_not_replayed_is_not_blamed_on_the_hardware():
    is_fp8 = threading.Event()

    class Linear(nn.Linear):
        def forward(self, x):
            return super().forward(x.to(torch.float8_e5m2).float() if is_fp8.is_set() else x)

    model = Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters())
    with Guard(model, optimizer, on_fault="skip", directory=None) as guard:
        for size in (1, 1, 1e5):
            is_fp8.set()
            output = model(torch.full((8, 4), float(size)))
            is_fp8.clear()
            optimizer.zero_grad()
            output.square().mean().backward()
            optimizer.step()
    (incident,) = guard.incidents
    assert (incident.root_cause, incident.diagnosis.cause) == (None, None)
    assert "proves nothing" in str(incident)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("mode", ["hooks", "functorch", "ew", "ghost"])
def test_opacus_goes_on_after_a_skipped_step(mode):
    opacus = pytest.importorskip("opacus")
    x = torch.randn(48, 4, generator=torch.Generator().manual_seed(0))
    x[27, 0] = math.nan
    model, criterion = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)), nn.CrossEntropyLoss()
    twin = copy.deepcopy(model)

    def run(model, is_guarded):
        loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, (x[:, 1] > 0).long()), 8)
        private, optimizer, *others = opacus.PrivacyEngine().make_private(
            module=model,
            optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
            data_loader=loader,
            criterion=copy.copy(criterion),
            noise_multiplier=0.0,
            max_grad_norm=1.0,
            poisson_sampling=False,
            grad_sample_mode=mode,
        )
        loss_fn = others[0] if mode == "ghost" else criterion
        guard = is_guarded and Guard(private, optimizer, on_fault="skip", directory=None)
        for step, (inputs, labels) in enumerate(loader):
            if guard or step != 3:
                optimizer.zero_grad()
                loss_fn(private(inputs), labels).backward()
                optimizer.step()
        return [parameter.tolist() for parameter in model.parameters()], guard and guard.counts["skips"]

    assert run(model, True) == (run(twin, False)[0], 1)
