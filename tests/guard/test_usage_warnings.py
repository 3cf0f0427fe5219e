"""Loops that leave something unprotected are told so, and their healthy twins are not."""

import math

import pytest
import torch

from surefoot import Guard, TrainingDiverged, check_gradients, diagnose
from tests.guard.rigs import Net, Rig, loss_fn, make_batch, make_batches


@pytest.mark.parametrize("backward", [False, True])
def test_a_divergence_policy_without_a_loss(backward, caplog):
    rig = Rig().guarded(on_divergence="rollback")
    for batch in make_batches(25):
        loss = loss_fn(rig.model, batch)
        if backward:
            loss.backward()
        else:
            rig.model.gain.grad = torch.autograd.grad(loss, rig.model.gain)[0]
        rig.update()
    assert ("Call guard.observe(loss)" in caplog.text) != backward


def test_collecting_experience_before_the_first_update_is_no_reason_to_warn(caplog):
    rig = Rig().guarded()
    for step in rig.guard.watch(range(220)):
        if step > 215:
            rig.backward(make_batch(step))
            rig.update()
    assert caplog.text == ""


def test_damage_by_an_optimizer_that_the_guard_was_not_given_is_not_called_unchanged():
    model = Net()
    given, other = torch.optim.SGD(model.head.parameters()), torch.optim.SGD(model.inp.parameters())

    def train():
        for batch in Guard(model, given, on_fault="skip").watch(make_batches(3, {1: "input"})):
            model.zero_grad()
            loss_fn(model, batch).backward()
            other.step()
            given.step()

    with pytest.raises(TrainingDiverged, match=r"(?s)The state is damaged.*inp\.weight now holds NaN"):
        train()


def test_a_criterion_in_place_of_a_loss_function():
    rig, criterion = Rig().guarded(), torch.nn.MSELoss()
    for call in (rig.guard.step, lambda *a: diagnose(rig.model, *a), lambda *a: check_gradients(rig.model, *a)):
        with pytest.raises(TypeError, match=r"function of \(model, batch\), not MSELoss"):
            call(torch.tensor(math.pi), criterion)
