"""Loops that leave something unprotected are told so, and their healthy twins are not."""

import math

import pytest
import torch

from surefoot import Guard, TrainingDiverged, check_gradients, diagnose
from tests.guard.rigs import Net, Rig, loss_fn, make_batch, make_batches


@pytest.mark.parametrize("observe", [False, True])
def test_a_divergence_policy_without_a_loss(observe, caplog):
    Rig(observe=observe).guarded(on_divergence="rollback").train(make_batches(25))
    assert ("Call guard.observe(loss)" in caplog.text) != observe


@pytest.mark.parametrize("given", [False, True])
def test_a_scheduler_that_the_guard_was_not_given(given, caplog):
    rig = Rig()
    rig.guard = Guard(rig.model, rig.optimizer, on_fault="skip", scheduler=rig.scheduler if given else None)
    rig.train(make_batches(3, {1: "input"}))
    assert ("Pass it to the guard as scheduler=" in caplog.text) != given


@pytest.mark.parametrize("inside", [False, True])
def test_a_body_that_draws_its_own_batches(inside, caplog):
    def get_batch():
        seed = torch.randint(6, ()).item()
        return make_batch(seed, "input" if seed == 0 else None)

    rig = Rig().guarded(replays=0, max_skip_share=1)
    for item in rig.guard.watch(range(30) if inside else (get_batch() for _ in range(30))):
        rig.backward(get_batch() if inside else item)
        rig.update()
    assert rig.guard.counts["skips"]
    assert ("drawing the same bad one again" in caplog.text) == inside


def test_damage_by_an_optimizer_that_the_guard_was_not_given_is_not_called_unchanged():
    model = Net()
    given, other = torch.optim.SGD(model.head.parameters()), torch.optim.SGD(model.inp.parameters())

    def train():
        for batch in Guard(model, given, on_fault="skip").watch(make_batches(3, {1: "input"})):
            model.zero_grad()
            loss_fn(model, batch).backward()
            given.step()
            other.step()

    with pytest.raises(TrainingDiverged, match=r"(?s)The state is damaged.*inp\.weight now holds NaN"):
        train()


def test_a_criterion_in_place_of_a_loss_function():
    rig, criterion = Rig().guarded(), torch.nn.MSELoss()
    for call in (rig.guard.step, lambda *a: diagnose(rig.model, *a), lambda *a: check_gradients(rig.model, *a)):
        with pytest.raises(TypeError, match=r"function of \(model, batch\), not MSELoss"):
            call(torch.tensor(math.pi), criterion)
