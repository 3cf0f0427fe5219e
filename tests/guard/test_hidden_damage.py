"""Bad values that arrive by a side door: between steps, in new modules, in state that is not in use."""

import math

import pytest
import torch
from torch import nn

from surefoot import Guard, TrainingDiverged, all_finite
from tests.guard.rigs import Rig, loss_fn, make_batches

BATCHES = make_batches(60)


def squared(model, x):
    return model(x).square().mean()


def test_bad_state_of_a_parameter_that_sits_out_a_step():
    rig = Rig().guarded().train(BATCHES[:5])
    rig.optimizer.state[rig.model.inp.weight]["exp_avg"].fill_(math.nan)
    rig.model.inp.requires_grad_(False)
    with pytest.raises(TrainingDiverged, match=r"step 5: the optimizer's exp_avg for inp\.weight"):
        rig.train(BATCHES[:1])


def test_finite_state_that_the_update_turns_into_nan():
    rig = Rig().guarded().train(BATCHES[:5])
    rig.optimizer.state[rig.model.gain]["exp_avg_sq"].fill_(-1)
    with pytest.raises(TrainingDiverged, match=r"step 5: gain came out of the update .* damaged"):
        rig.train(BATCHES[:1])


def test_a_buffer_that_gains_a_nan_between_steps_is_rolled_back():
    rig = Rig().guarded(on_fault="rollback", snapshot_every=20).train(BATCHES[:40])
    rig.model.norm.running_var[0] = math.nan  # the snapshot of step 40 will hold it
    rig.train(BATCHES[:1])
    assert [(i.diagnosis.tensor, i.restored_step) for i in rig.guard.incidents] == [("norm.running_var", 20)]
    assert all_finite(rig.model)


def test_a_buffer_that_is_set_to_infinity_between_steps_is_no_fault():
    rig = Rig().guarded().train(BATCHES[:3])
    rig.model.level.fill_(math.inf)
    assert rig.train(BATCHES[:3]).guard.incidents == []


@pytest.mark.parametrize("arrival", ["lazy", "added"])
def test_statistics_that_did_not_exist_when_the_guard_was_built(arrival):
    model = nn.Sequential(nn.Linear(2, 2), nn.LazyBatchNorm1d() if arrival == "lazy" else nn.Identity())
    guard = Guard(model, torch.optim.SGD(model.parameters()), on_fault="skip", directory=None)
    if arrival == "added":
        model[1] = nn.BatchNorm1d(2)
    guard.step(torch.full((4, 2), math.nan), squared)
    assert (model[1].running_var.tolist(), model[1].num_batches_tracked) == ([1, 1], 0)


def test_a_value_observed_between_steps_counts_for_the_earlier_one():
    guard = Rig().guarded().guard
    for batch, accuracy in zip(BATCHES, [0.5, math.nan, 0.5], strict=False):
        guard.step(batch, loss_fn)
        guard.observe(accuracy=accuracy)
    assert [(incident.step, incident.action) for incident in guard.incidents] == [(1, "warn")]
    assert guard.counts["steps"] == 3


def test_a_metric_observed_in_the_loss_function_is_explained():
    guard = Rig().guarded().guard

    def with_metric(model, batch):
        guard.observe(entropy=(batch["x"] * 0).log())
        return loss_fn(model, batch)

    guard.step(BATCHES[0], with_metric)
    assert guard.incidents[0].diagnosis.op == "log"


def test_two_optimizers_under_a_scaler_get_through_a_rollback():
    model, scaler = nn.Linear(2, 2), torch.amp.GradScaler("cpu", init_scale=8.0)
    optimizers = [torch.optim.AdamW([parameter]) for parameter in model.parameters()]
    guard = Guard(model, optimizers, scaler=scaler, on_fault="rollback", directory=None)
    for step in range(4):
        if step == 2:
            model.weight.data[0, 0] = math.nan
        guard.step(torch.ones(3, 2), squared)
    assert [incident.action for incident in guard.incidents] == ["rollback"]
    assert all_finite(model)
