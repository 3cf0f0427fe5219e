"""Loops that change their ways after the guard has stopped reading gradients at the end of each backward pass."""

import math

import pytest
import torch

from surefoot import TrainingDiverged
from tests.guard.rigs import Rig, loss_fn, make_batches, without

PLAIN = make_batches(8)


def skipped_steps(rig):
    return [incident.step for incident in rig.guard.incidents if incident.action == "skip"]


def test_clipping_that_starts_late_hides_no_infinity():
    rig = Rig().guarded(on_fault="stop").train(PLAIN)
    rig.clip = "value"
    with pytest.raises(TrainingDiverged, match="step 10: a gradient was not finite before it was clipped"):
        rig.train(make_batches(5, {2: "infinite_gradient"}))


@pytest.mark.parametrize("index", range(3))
def test_accumulation_that_starts_late_drops_whole_windows(index):
    faults = {index: "backward"}
    states = []
    for guarded in (False, True):
        rig = (Rig().guarded() if guarded else Rig()).train(PLAIN)
        rig.accumulate, batches = 3, make_batches(9, faults)
        states.append(rig.train(batches if guarded else without(batches, faults, 3)).state())
    assert skipped_steps(rig) == [8]
    assert rig.guard.incidents[0].diagnosis.phase == "backward"
    assert states[0] == states[1]


def test_freezing_parameters_does_not_hide_a_backward_pass():
    rig = Rig().guarded().train(PLAIN)
    rig.model.head.requires_grad_(False)
    rig.accumulate = 2
    assert rig.train(make_batches(4)).guard.counts["steps"] == 10


def test_a_gradient_spoilt_behind_autograds_back_is_caught():
    rig = Rig().guarded(replays=0).train(PLAIN)
    for batch in rig.guard.watch(PLAIN[:1]):
        rig.backward(batch)
        rig.model.inp.weight.grad.data[0, 0] = math.nan
        rig.update()
    assert skipped_steps(rig) == [8]


def test_a_frozen_parameter_that_keeps_a_gradient_is_no_trouble():
    rig = Rig().guarded().train(PLAIN[:1])
    rig.model.head.requires_grad_(False)
    for batch in rig.guard.watch(PLAIN):
        rig.model.head.bias.grad = torch.zeros(3, device=rig.device)
        rig.backward(batch)
        rig.update()
    assert (rig.guard.counts["steps"], rig.guard.incidents) == (9, [])


def test_iterations_without_an_update_break_a_run_of_faults():
    rig = Rig().guarded(replays=0, max_consecutive_skips=1).train(PLAIN)
    for batch in rig.guard.watch(make_batches(3, {0: "buffer", 2: "buffer"})):
        rig.guard.observe(loss_fn(rig.model, batch))
    assert skipped_steps(rig) == [8, 10]


def test_a_stop_that_a_break_kept_from_being_raised_comes_at_the_end_of_the_block():
    rig = Rig().guarded(on_fault="stop")

    def train():
        with rig.guard:
            for batch in rig.guard.watch(make_batches(2, {0: "input"})):
                rig.backward(batch)
                rig.update()
                break

    with pytest.raises(TrainingDiverged, match="step 0"):
        train()


def test_the_loaders_attributes_stay_within_reach():
    assert Rig().guarded().guard.watch(torch.utils.data.DataLoader(PLAIN)).dataset is PLAIN


@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_first_parameter_group_may_be_empty(accumulate):
    def make_optimizer(parameters):  # as transformers builds it when only biases are trained
        return torch.optim.AdamW([{"params": []}, {"params": parameters, "weight_decay": 0}])

    faults = {2: "backward"}
    batches = make_batches(6, faults)
    expected = Rig(make_optimizer, accumulate=accumulate).train(without(batches, faults, accumulate)).state()
    assert Rig(make_optimizer, accumulate=accumulate).guarded().train(batches).state() == expected
