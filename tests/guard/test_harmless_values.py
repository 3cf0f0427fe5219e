"""Values that are not finite and would not reach the weights. Their runs end as they do without a guard."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from surefoot import Guard, TrainingDiverged, all_finite
from tests.guard.rigs import seed_everything, state_of


def mean_over_nothing(logits, labels, is_odd):
    return F.cross_entropy(logits, labels) + logits[: 0 if is_odd else 2].mean()


def all_labels_ignored(logits, labels, is_odd):
    return F.cross_entropy(logits, torch.full_like(labels, -100) if is_odd else labels)


def infinite_constant(logits, labels, is_odd):
    return F.cross_entropy(logits, labels) + (math.inf if is_odd else 0)


def nan_gradient(logits, labels, is_odd):
    return F.cross_entropy(logits, labels) + (logits.abs().sum() * (not is_odd)).sqrt()


def replace_nan(optimizer, *_):
    for parameter in optimizer.param_groups[0]["params"]:
        parameter.grad.nan_to_num_(0, 0, 0)


class RepairingAdam(torch.optim.Adam):
    def step(self):
        replace_nan(self)
        super().step()


def train(loss_fn, *, kind=torch.optim.Adam, repair=None, scale=None, watch=False, on_fault=None):
    seed_everything()
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 3))
    optimizer = kind(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    scaler = torch.amp.GradScaler("cpu", init_scale=scale or 1.0, enabled=bool(scale))
    guard = Guard(model, optimizer, on_fault=on_fault, directory=None) if on_fault else None
    if repair == "hook":
        optimizer.register_step_pre_hook(replace_nan)
    batches = torch.randn(40, 8, 4)
    for step, x in enumerate(guard.watch(batches) if guard and watch else batches):
        optimizer.zero_grad()
        scaler.scale(loss_fn(model(x), x[:, :3].argmax(1), step < 15 or step % 3 == 0)).backward()
        if repair == "loop":
            replace_nan(optimizer)
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
    assert all_finite(model)
    return state_of(model, optimizer, scheduler, scaler), guard


@pytest.mark.parametrize("on_fault", ["skip", "rollback"])
@pytest.mark.parametrize("settings", [{}, {"watch": True}, {"scale": 1024.0}], ids=str)
@pytest.mark.parametrize("loss_fn", [mean_over_nothing, all_labels_ignored, infinite_constant])
def test_a_bad_loss_with_finite_gradients_is_applied_with_one_warning(loss_fn, settings, on_fault):
    state, guard = train(loss_fn, on_fault=on_fault, **settings)
    assert state == train(loss_fn, **settings)[0]
    (incident,) = guard.incidents
    assert (incident.step, incident.kind, incident.action) == (0, "warning", "warn")
    assert "It does not reach the weights" in incident.message
    assert (guard.counts["skips"], guard.healthy) == (0, True)


def test_each_place_gets_its_own_warning():
    def in_turn(logits, labels, is_odd):
        return (mean_over_nothing if labels[0] else all_labels_ignored)(logits, labels, is_odd)

    _, guard = train(in_turn, on_fault="skip")
    assert len({incident.message.rpartition(" for ")[2] for incident in guard.incidents}) == len(guard.incidents) == 2


def test_a_harmless_place_does_not_excuse_a_later_fault():
    def then_harmful(logits, labels, is_odd):
        return mean_over_nothing(logits if is_odd else logits * math.nan, labels, is_odd)

    _, guard = train(then_harmful, on_fault="skip")
    assert [incident.step for incident in guard.incidents if incident.action == "skip"] == [
        step for step in range(15, 40) if step % 3
    ]


def test_stop_still_stops_at_any_nan_loss():
    with pytest.raises(TrainingDiverged, match="step 0: the loss is NaN"):
        train(mean_over_nothing, on_fault="stop")


@pytest.mark.parametrize("settings", [{"repair": "loop"}, {"repair": "hook"}, {"kind": RepairingAdam}], ids=str)
def test_gradients_that_are_repaired_are_applied_with_one_warning(settings):
    state, guard = train(nan_gradient, on_fault="skip", **settings)
    assert state == train(nan_gradient, **settings)[0]
    assert [(incident.kind, incident.action) for incident in guard.incidents] == [("warning", "warn")]


def test_a_loss_scale_that_is_too_high_falls_although_the_loss_is_nan():
    def steep(logits, labels, is_odd):
        return 1e3 * mean_over_nothing(logits, labels, is_odd)

    state, guard = train(steep, scale=2.0**125, on_fault="skip")
    assert (state, guard.counts["skips"]) == (train(steep, scale=2.0**125)[0], 0)


def test_gradients_that_another_network_clears_before_its_update_are_no_fault():
    def train_gan(is_guarded):
        seed_everything()
        generator, critic = nn.Linear(4, 4), nn.Linear(4, 1)
        of_generator, of_critic = (torch.optim.Adam(each.parameters()) for each in (generator, critic))
        guard = is_guarded and Guard([generator, critic], [of_generator, of_critic], on_fault="skip", directory=None)
        for noise in torch.randn(6, 8, 4):
            of_generator.zero_grad()
            (critic(generator(noise)).mean() + (critic.weight * 0).sum().sqrt()).backward()
            of_generator.step()
            of_critic.zero_grad()
            critic(generator(noise).detach()).square().mean().backward()
            of_critic.step()
        return state_of(generator, critic), guard

    state, guard = train_gan(True)
    assert (state, guard.counts["skips"]) == (train_gan(False)[0], 0)


def train_transitions(on_fault=None, damage=None):
    """As in a CRF, a parameter forbids some transitions."""
    seed_everything()
    model = nn.Embedding(3, 3)
    model.weight.data.fill_diagonal_(-math.inf)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    guard = Guard(model, optimizer, on_fault=on_fault, directory=None) if on_fault else None
    for step, tags in enumerate(torch.randint(3, (30, 8))):
        if step == damage:
            model.weight.data[0, 1] = math.nan
        optimizer.zero_grad()
        F.cross_entropy(model(tags), (tags + 1) % 3).backward()
        optimizer.step()
    return state_of(model, optimizer), guard


@pytest.mark.parametrize("on_fault", ["skip", "rollback"])
def test_a_mask_in_a_trained_parameter_is_no_fault(on_fault):
    state, guard = train_transitions(on_fault)
    assert (state, guard.incidents) == (train_transitions()[0], [])


def test_damage_beside_a_mask_is_found():
    with pytest.raises(TrainingDiverged, match="The state is damaged"):
        train_transitions("skip", damage=12)
