"""Where the update lands, a step is replayed only if that can leave no trace."""

import collections
import itertools
import threading

import numpy as np
import pytest
import torch
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

from surefoot import Guard

SEEN = []
STEPS = itertools.count()


class Layer(nn.Linear):
    def __init__(self, effect=None, state=None):
        super().__init__(4, 4)
        self.effect, self.state = effect, state

    def forward(self, x):
        if self.effect:
            self.effect(self, x)
        return super().forward(x)


def assign(layer, x):
    layer.state = x


def append(layer, x):
    layer.state.append(x)


def set_item(layer, x):
    layer.state["x"] = x


def draw(layer, x):
    layer.state.normal()


def use_global(layer, x):
    SEEN.append(None)


def call_helper(layer, x):
    use_global(layer, x)


def hooked(register):
    model = nn.Linear(4, 4)
    register(model)(lambda *_: SEEN.append(None))
    return model


WITH_EFFECTS = {
    "attribute": lambda: Layer(assign),
    "list": lambda: Layer(append, []),
    "deque": lambda: Layer(append, collections.deque()),
    "dict": lambda: Layer(set_item, {}),
    "NumPy generator": lambda: Layer(draw, np.random.default_rng(0)),
    "global": lambda: Layer(use_global),
    "helper": lambda: Layer(call_helper),
    "iterator": lambda: Layer(lambda *_: next(STEPS)),
    "output": lambda: Layer(lambda *_: print("called")),
    "forward hook": lambda: hooked(lambda model: model.register_forward_hook),
    "gradient hook": lambda: hooked(lambda model: model.weight.register_hook),
}
WITHOUT_EFFECTS = {
    "own layer": Layer,
    "buffers and dropout": lambda: nn.Sequential(Layer(), nn.BatchNorm1d(4), nn.Dropout()),
    "pure function": lambda: Layer(lambda layer, x: x.sum() * len(x)),
}


def is_replayed(model, forward=lambda model: model(torch.randn(8, 4))):
    """Take a step whose NaN loss does no harm. Only a replay can name the operation."""
    optimizer = torch.optim.SGD(model.parameters())
    with Guard(model, optimizer, on_fault="skip", directory=None) as guard:
        output = forward(model)
        (output.mean() + output[:0].mean()).backward()
        optimizer.step()
    (incident,) = guard.incidents
    assert incident.action == "warn"
    return incident.diagnosis.op == "mean"


@pytest.mark.parametrize("name", WITH_EFFECTS)
def test_code_that_could_leave_a_trace_does_not_run_again(name):
    assert not is_replayed(WITH_EFFECTS[name]())


@pytest.mark.parametrize("name", WITHOUT_EFFECTS)
def test_other_code_does(name):
    assert is_replayed(WITHOUT_EFFECTS[name]())


def test_a_model_of_transformers_does():
    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=16))
    assert is_replayed(model, lambda model: model(torch.randint(16, (2, 5))).logits)


def test_nothing_runs_again_beside_a_thread_that_may_draw_random_numbers():
    done = threading.Event()
    thread = threading.Thread(target=lambda: done.wait())
    thread.start()
    try:
        assert not is_replayed(Layer())
    finally:
        done.set()
        thread.join()
