"""Runs in which each parameter has an optimizer of its own."""

import contextlib
import gc
import inspect
import math
import weakref

import pytest
import torch
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.utils.data import DataLoader

import surefoot
from tests.auto.programs import unit

STEPS = 12


class OwnSGD(torch.optim.Optimizer):
    """It cannot be called without a gradient."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self):
        (group,) = self.param_groups
        group["params"][0].data -= group["lr"] * group["params"][0].grad


def in_hooks(parameters, kind=torch.optim.Adam, set_to_none=True, lr=0.01):
    optimizers = {p: kind([p], lr=lr) for p in parameters}

    def update(p):
        optimizers[p].step()
        optimizers[p].zero_grad(set_to_none)

    for p in parameters:
        p.register_post_accumulate_grad_hook(update)
    return optimizers.values


def zeroed_in_hooks(parameters):
    return in_hooks(parameters, set_to_none=False)


def own_in_hooks(parameters):
    return in_hooks(parameters, OwnSGD)


def applied_by_torch(parameters):
    _apply_optimizer_in_backward(torch.optim.Adam, parameters, {"lr": 0.01})
    return lambda: None


def made_late(parameters, kind=torch.optim.Adam, edit=lambda p: None):
    optimizers = {}

    def update():
        for p in parameters:
            if p not in optimizers:
                optimizers[p] = kind([p], lr=0.01)
            edit(p)
            optimizers[p].step()
            p.grad = None

    update.optimizers = optimizers
    return update


def own_made_late(parameters):
    return made_late(parameters, OwnSGD)


def made_early(parameters):
    update = made_late(parameters)
    update.optimizers.update({p: torch.optim.Adam([p], lr=0.01) for p in parameters})
    return update


IN_BACKWARD = [in_hooks, zeroed_in_hooks, own_in_hooks, applied_by_torch]
SET_UPS = [*IN_BACKWARD, made_late, own_made_late, made_early]


def network(blocks=3):
    layers = [layer for _ in range(blocks) for layer in (nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh())]
    return nn.Sequential(*layers, nn.Linear(4, 1))


def fit(set_up, bad=None, *, epochs=1, make_model=network, term=lambda model, step: 0, guard=None):
    """Return the weights and buffers after each step."""
    torch.manual_seed(0)
    model, rows, states = make_model(), torch.randn(8 * STEPS, 4), []
    if bad is not None:
        rows[bad] = 0
    after_pass = set_up(list(model.parameters()))
    with guard(model, list(after_pass())) if guard else contextlib.nullcontext():
        for _ in range(epochs):
            for x in DataLoader(rows, 8):
                (model(unit(x)).square().mean() + term(model, len(states))).backward()
                after_pass()
                states.append(torch.cat([each.flatten() for each in model.state_dict().values()]))
    return torch.stack(states)


@pytest.mark.parametrize("set_up", SET_UPS)
def test_a_healthy_run_is_one_run_and_ends_on_the_same_weights(auto, caplog, set_up):
    expected = fit(set_up)
    session = auto()
    assert torch.equal(fit(set_up), expected)
    assert str(session).splitlines()[0].endswith(f"for {STEPS} steps: nothing was reported.")
    assert not caplog.records
    assert not surefoot.load_incidents(".")


@pytest.mark.parametrize(("set_up", "row"), [*((each, 77) for each in SET_UPS), (in_hooks, 5), (made_early, 5)])
def test_a_bad_row_is_one_incident_with_its_line_and_its_row(auto, set_up, row):
    session = auto()
    states, step = fit(set_up, bad=row), row // 8
    (incident,) = surefoot.load_incidents("incidents")
    assert (incident.step, incident.action, incident.diagnosis.dataset_indices) == (step, "skip", [row])
    assert incident.diagnosis.lineno == inspect.getsourcelines(unit)[1] + 1
    assert states.isfinite().all()
    assert not step or torch.equal(states[step], states[step - 1])
    assert not torch.equal(states[step], states[step + 1])
    assert f"for {STEPS} steps: 1 skipped" in str(session)


@pytest.mark.parametrize("set_up", [made_late, own_made_late])
def test_a_fault_that_comes_before_any_optimizer_is_skipped_once(auto, set_up):
    session = auto()
    assert fit(set_up, bad=5, make_model=lambda: nn.Sequential(*network()[::3])).isfinite().all()
    assert [incident.action for incident in surefoot.load_incidents("incidents")] == ["skip"]
    assert f"for {STEPS} steps: 1 skipped" in str(session)


@pytest.mark.parametrize("set_up", [in_hooks, applied_by_torch, made_late])
def test_after_the_first_fault_a_bad_row_costs_only_itself(auto, set_up):
    session = auto()
    states = fit(set_up, bad=77, epochs=2)
    assert states.isfinite().all()
    assert not torch.equal(states[STEPS + 9], states[STEPS + 8])
    assert (session.summary.runs()[0].counts["dropped_samples"], "1 skipped" in str(session)) == (1, True)


def root_at_zero(layer):
    """Return a term that is zero, and whose gradient for one bias is not finite in step 5."""
    return lambda model, step: ((bias := model[layer].bias) - bias.detach() + (step != 5)).sqrt().sum() * 0.5


@pytest.mark.parametrize(("set_up", "layer"), [(made_late, 0), (made_late, 6), (applied_by_torch, 6)])
def test_one_bad_gradient_among_many_is_one_incident_that_says_what_was_applied(auto, set_up, layer):
    auto()
    states = fit(set_up, term=root_at_zero(layer))
    (incident,) = surefoot.load_incidents("incidents")
    assert (incident.step, incident.diagnosis.phase, incident.diagnosis.filename) == (5, "backward", __file__)
    assert states.isfinite().all()
    assert torch.equal(states[5], states[4]) == ("The model is unchanged" in incident.message) == (set_up is made_late)


def test_gradients_that_the_loop_repairs_one_by_one_are_applied(auto):
    def set_up(parameters):
        return made_late(parameters, edit=lambda p: p.grad.clamp_(-1, 1))

    expected = fit(set_up, term=root_at_zero(6))
    session = auto()
    assert torch.equal(fit(set_up, term=root_at_zero(6)), expected)
    assert "skipped" not in str(session)


@pytest.mark.parametrize("set_up", [made_late, in_hooks])
def test_a_finite_gradient_that_overflows_adam_is_undone(auto, caplog, set_up):
    session = auto()
    states = fit(set_up, term=lambda model, step: (model[6].bias - model[6].bias.detach()).sum() * 1e30 * (step == 5))
    assert f"for {STEPS} steps: 1 {'skipped' if set_up is made_late else 'fault'}." in str(session)
    assert "makes exp_avg_sq overflow" in caplog.text
    assert "damaged" not in caplog.text
    assert not any(record.exc_info for record in caplog.records)
    assert (states[-1] != states[-2])[states[4] != states[3]].all()


def test_a_warm_up_from_zero_is_not_taken_for_missing_gradients(auto, caplog):
    auto()
    fit(lambda parameters: in_hooks(parameters, lr=0.0))
    assert not caplog.records


def test_four_optimizers_in_the_backward_pass_may_be_given_to_a_guard():
    def guard(model, optimizers):
        guards.append(surefoot.Guard(model, optimizers, on_fault="skip"))
        return guards[0]

    guards = []
    assert fit(in_hooks, bad=77, make_model=lambda: nn.Sequential(*network(1)[::3]), guard=guard).isfinite().all()
    assert (guards[0].counts["steps"], guards[0].bad_samples) == (STEPS, {77: 1})


def test_a_rollback_takes_all_the_optimizers_back(auto):
    session = auto(on_fault="rollback", snapshot_every=2, max_consecutive_skips=1)
    states = fit(made_late, term=lambda model, step: model[0].bias.sum() * (math.nan if step in (7, 8) else 0))
    assert "1 rollback" in str(session)
    assert any(torch.equal(states[8], earlier) for earlier in states[:6])
    assert states.isfinite().all()


def test_the_model_is_freed_with_its_optimizers(auto):
    session, models = auto(), []

    def make_model():
        models.append(weakref.ref(model := network()))
        return model

    for _ in range(2):
        fit(made_late, make_model=make_model)
        gc.collect()
    assert [each() for each in models] == [None, None]
    assert f"guarded Sequential (Adam) for {2 * STEPS} steps in 2 runs: nothing" in str(session)


@pytest.mark.parametrize("make_model", [lambda: nn.Linear(4, 1, bias=False), lambda: nn.Linear(4, 1)])
def test_many_small_models_stay_separate_runs(auto, make_model):
    session, models = auto(), [make_model() for _ in range(10)]
    optimizers = [torch.optim.SGD(model.parameters()) for model in models]
    for model, optimizer in zip(models, optimizers, strict=True):
        model(torch.randn(8, 4)).mean().backward()
        optimizer.step()
    assert "10 steps in 10 runs" in str(session)


def test_under_a_scaler_the_run_is_told_that_it_is_not_guarded(auto, caplog):
    def train():
        torch.manual_seed(0)
        model, scaler = network(), torch.amp.GradScaler("cpu")
        optimizers = [torch.optim.SGD([p]) for p in model.parameters()]
        for x in torch.randn(3, 8, 4):
            model.zero_grad()
            scaler.scale(model(x).mean()).backward()
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
        return nn.utils.parameters_to_vector(model.parameters())

    expected = train()
    auto()
    assert torch.equal(train(), expected)
    (message,) = caplog.messages
    assert "not guarded: each parameter has an optimizer of its own" in message
