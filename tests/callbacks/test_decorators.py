from functools import reduce
from itertools import permutations

import pytest
import torch

from surefoot import callbacks
from surefoot.callbacks import (
    Callback,
    add_to_loss,
    on_criterion,
    on_end,
    on_sample,
    on_start,
    on_step_training,
    once,
    once_per_epoch,
    only_if,
)
from tests.trainer.runs import HOOKS, Recorder, assert_same_model, batches, fitted, make

odd = only_if(lambda state: state.batch_index % 2)


def stack(decorators, function):
    return reduce(lambda inner, decorator: decorator(inner), decorators, function)


@pytest.mark.parametrize("hook", HOOKS)
def test_a_decorator_fires_at_its_hook(hook):
    recorder = Recorder()
    decorated = getattr(callbacks, hook)(lambda state: recorder.calls.append("decorated"))
    make(recorder, decorated).fit(batches(2), batches(1))
    calls = recorder.calls
    assert [calls[i - 1] for i, call in enumerate(calls) if call == "decorated"] == [hook] * calls.count(hook) != []


@pytest.mark.parametrize(
    ("decorators", "expected"),
    [
        ([on_sample, on_step_training, odd], [(0, 1), (0, 1), (1, 1), (1, 1)]),
        ([on_sample, odd, once], [(0, 1)]),
        ([on_sample, odd, once_per_epoch], [(0, 1), (1, 1)]),
        ([add_to_loss, odd, once_per_epoch], [(0, 1), (1, 1)]),
        ([add_to_loss, once, once_per_epoch], [(0, 0)]),
        ([on_sample, odd, only_if(lambda state: state.epoch)], [(1, 1)]),
    ],
)
def test_decorators_stack_in_any_order(decorators, expected):
    seen = []
    for order in permutations(decorators):
        seen.clear()
        fitted(batches(3), stack(order, lambda s: seen.append((s.epoch, s.batch_index)) or 0.0), epochs=2)
        assert seen == expected


def test_stacking_leaves_the_inner_callback_as_it_was():
    seen = []
    inner = on_start(seen.append)
    on_end(inner)
    fitted(batches(1), inner)
    assert len(seen) == 1


def test_conditions_on_methods_keep_each_instance_apart():
    class Counter(Callback):
        def __init__(self, enabled):
            self.enabled, self.count = enabled, 0

        @once_per_epoch
        @only_if(lambda self, state: self.enabled)
        def on_sample(self, state):
            self.count += 1

    counters = [Counter(True), Counter(True), Counter(False)]
    fitted(batches(), *counters, epochs=2)
    assert [counter.count for counter in counters] == [2, 2, 0]


def test_a_predicate_s_own_type_error_is_raised_from_its_one_call():
    calls = []
    with pytest.raises(TypeError, match="has no len"):
        fitted(batches(), only_if(lambda state: calls.append(1) or len(3))(on_sample(print)))
    assert calls == [1]


def test_an_added_loss_counts_in_both_phases_and_leaves_the_original_tensor():
    originals = []
    keep = on_criterion(lambda state: originals.append(state.loss))
    (plain,) = make().fit(batches(), batches(2))
    (added,) = make(keep, add_to_loss(lambda state: torch.tensor([10.0]))).fit(batches(), batches(2))
    assert (added["loss"], added["val_loss"]) == pytest.approx((plain["loss"] + 10, plain["val_loss"] + 10))
    assert max(originals) < 10


def test_an_added_loss_is_trained_on():
    replace = on_criterion(lambda state: setattr(state, "loss", state.loss + state.y_pred.sum()))
    assert_same_model(fitted(batches(), add_to_loss(lambda s: s.y_pred.sum())), fitted(batches(), replace))


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="returned None"):
        fitted(batches(), add_to_loss(lambda state: None))
    with pytest.raises(TypeError, match="has no hook"):
        make(once(print))
    with pytest.raises(TypeError, match="needs a function"):
        on_start(3)
    with pytest.raises(TypeError, match="needs a function"):
        only_if(True)
    with pytest.raises(AttributeError, match="stop"):
        fitted(batches(), on_start(lambda state: setattr(state, "stop", True)))
