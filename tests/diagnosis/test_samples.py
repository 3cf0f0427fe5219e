import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from surefoot import diagnose
from surefoot._diagnosis.sample_search import Search, replay_limit
from tests.cases.loading import Case
from tests.diagnosis.steps import Counted, batch_with_blanks, small_model, standardised_loss

pytestmark = pytest.mark.filterwarnings("ignore:std")


def shuffled_loss(model, batch):
    """No trace can follow the samples through this, so they must be searched for."""
    order = torch.arange(len(batch[0])).flip(0)
    return standardised_loss(model, (batch[0][order], batch[1][order]))


@settings(max_examples=15)
@given(st.sets(st.integers(0, 19), min_size=1, max_size=4), st.sampled_from([standardised_loss, shuffled_loss]))
def test_the_samples_are_exactly_the_bad_ones(blanks, loss_fn):
    found = diagnose(small_model(), batch_with_blanks(*blanks, size=20), loss_fn)
    assert (found.samples, found.cause) == (sorted(blanks), "batch")


@given(st.integers(4, 2000), st.data())
def test_the_search_finds_loners_and_a_pair_within_its_limit(size, data):
    bad = data.draw(st.lists(st.integers(0, size - 1), min_size=1, max_size=3, unique=True))
    pair = set(bad[:2]) if len(bad) > 1 and size > 5 and data.draw(st.booleans()) else set()
    trials = []

    def fails(samples):
        trials.append(samples)
        return bool(set(samples) & (set(bad) - pair)) or bool(pair and pair <= set(samples))

    assert Search(size, fails).run(None).samples == sorted(bad)
    assert len(trials) <= replay_limit(size)


@pytest.mark.parametrize("size", [16, 1024])
def test_replays_grow_with_the_logarithm_of_the_batch(size):
    loss_fn = Counted(shuffled_loss)
    assert diagnose(small_model(), batch_with_blanks(11, size=size), loss_fn).samples == [11]
    assert loss_fn.calls <= 8 + 2 * math.log2(size)


def test_samples_that_the_trace_proves_cost_one_replay_however_many():
    blanks, loss_fn = list(range(0, 256, 3)), Counted(standardised_loss)
    assert diagnose(small_model(), batch_with_blanks(*blanks, size=256), loss_fn).samples == blanks
    assert loss_fn.calls == 3


def test_too_many_to_search_for_are_not_guessed():
    loss_fn = Counted(shuffled_loss)
    found = diagnose(small_model(), batch_with_blanks(*range(1, 256, 2), size=256), loss_fn)
    assert found.samples is None
    assert loss_fn.calls <= 34 + 6 * 8


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("nan_input_feature", "batch"),
        ("all_labels_ignored", "batch"),
        ("no_positive_anchors", "batch"),
        ("duplicate_pair_distance", "batch"),
        ("constant_advantages", "batch"),
        ("mask_by_multiplying_infinity", "model"),
        ("distance_to_itself", "model"),
        ("hidden_state_carried_over", "model"),
        ("fp16_mask_inf_times_zero", "model"),
        ("fp16_adam_eps_underflow", "model"),
    ],
)
def test_a_bad_batch_is_told_from_a_bad_model(name, cause):
    assert Case.named(name).diagnose().cause == cause


def test_the_model_is_not_blamed_while_an_entry_of_the_batch_is_untried():
    batch = {"x": torch.ones(8, 2), "scale": torch.zeros(3)}
    found = diagnose(nn.Linear(2, 3), batch, lambda model, b: (model(b["x"]) * b["scale"]).log().sum())
    assert (found.op, found.samples, found.cause) == ("log", None, None)


def test_a_fault_that_does_not_happen_again_is_transient():
    flips = iter([math.inf])

    def loss_fn(model, x):
        return (model(x) / (1 / next(flips, 1.0))).sum()

    found = diagnose(nn.Linear(2, 1), torch.ones(4, 2), loss_fn)
    assert (found.cause, found.reproduced, found.samples, found.op) == ("transient", False, None, "div")
    assert "hardware" in found.hint
