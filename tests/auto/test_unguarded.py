"""Runs that no guard can see are told so at their start, and programs that only look like them are not."""

import copy

import pytest
import torch
from torch import nn

from tests.auto.programs import mlp


def loss_of(model, x=None):
    x = torch.randn(8, 4) if x is None else x
    return (model(x) - 1).square().mean()


def by_hand(model):
    while True:
        model.zero_grad()
        loss_of(model).backward()
        with torch.no_grad():
            for p in model.parameters():
                p -= 0.01 * p.grad
        yield


def through_data(model):
    while True:
        loss_of(model).backward()
        for p in model.parameters():
            p.data.add_(p.grad.data, alpha=-0.01)
            p.grad.data.zero_()
        yield


def beside_an_idle_optimizer(model):
    _optimizer = torch.optim.SGD(model.parameters())
    yield from by_hand(model)


def beside_another_model_s_optimizer(model):
    _optimizer = torch.optim.SGD(nn.Linear(3, 3).parameters())
    yield from by_hand(model)


def with_accumulation(model):
    while True:
        for _ in range(3):
            loss_of(model).backward()
        for p in model.parameters():
            p.data -= 0.01 * p.grad
            p.grad = None
        yield


def with_autograd_grad(model):
    while True:
        for p, g in zip(model.parameters(), torch.autograd.grad(loss_of(model), list(model.parameters())), strict=True):
            p.data -= 0.01 * g.sign()
        yield


def with_torch_func(model):
    weights = {name: p.detach() for name, p in model.named_parameters()}
    while True:
        slopes = torch.func.grad(lambda w: loss_of(lambda x: torch.func.functional_call(model, w, x)))(weights)
        weights = {name: weights[name] - 0.01 * slopes[name] for name in weights}
        yield


@pytest.mark.parametrize(
    "loop",
    [
        by_hand,
        through_data,
        beside_an_idle_optimizer,
        beside_another_model_s_optimizer,
        with_accumulation,
        with_autograd_grad,
        with_torch_func,
    ],
)
def test_an_update_without_an_optimizer_is_told_once_in_the_first_steps(auto, caplog, loop):
    def train():
        torch.manual_seed(0)
        steps = loop(model := mlp())
        told = [(next(steps), len(caplog.records))[1] for _ in range(40)]
        return told, nn.utils.parameters_to_vector(model.parameters()), torch.get_rng_state()

    _, *expected = train()
    session = auto()
    told, *result = train()
    assert (told[5], told[-1]) == (1, 1)
    assert "Sequential is not guarded: its weights are updated by hand" in caplog.text
    assert "Sequential was not guarded" in str(session)
    assert all(map(torch.equal, result, expected))


@pytest.mark.parametrize("in_place", [True, False])
def test_so_is_one_of_bare_tensors(auto, caplog, in_place):
    auto()
    weight = torch.zeros(4, requires_grad=True)
    for x in torch.randn(6, 64, 4, generator=torch.Generator().manual_seed(0)):
        (x @ weight - x.sum(1)).square().mean().backward()
        if in_place:
            weight.data -= 0.01 * weight.grad
            weight.grad = None
        else:
            weight = (weight - 0.01 * weight.grad).detach().requires_grad_()
    assert sum("is not guarded" in message for message in caplog.messages) == 1


def test_an_optimizer_that_never_steps_is_told_once(auto, caplog):
    auto()
    optimizer = torch.optim.SGD((model := mlp()).parameters())
    for _ in range(60):
        optimizer.zero_grad()
        loss_of(model).backward()
    (message,) = caplog.messages
    assert "SGD.step() has never been called" in message


def long_accumulation(model):
    """Its forward pass changes the table."""
    table = nn.Embedding(4, 4, max_norm=0.1)
    optimizer = torch.optim.SGD([*model.parameters(), *table.parameters()])
    for _ in range(220):
        loss_of(model, table(torch.randint(4, (1,)))).backward()
    optimizer.step()


def attribution(model):
    for x in torch.randn(20, 8, 4):
        model.zero_grad()
        loss_of(model, x.requires_grad_()).backward()


def gradients_of_each_sample(model):
    weights = dict(model.named_parameters())
    slope = torch.func.grad(lambda w, x: loss_of(lambda x: torch.func.functional_call(model, w, x), x))
    for x in torch.randn(8, 8, 4):
        torch.func.vmap(slope, (None, 0))(weights, x)


def attack(model):
    x, delta = torch.randn(8, 4), nn.Parameter(torch.zeros(8, 4))
    for _ in range(20):
        loss_of(model, x + delta).backward()
        delta.data += 0.01 * delta.grad.sign()
        delta.grad.zero_()


def attack_on_a_frozen_model(model):
    attack(model.requires_grad_(False))


def targeted_attack(model):
    x = torch.randn(8, 4)
    for _ in range(20):
        (slope,) = torch.autograd.grad(loss_of(model, x.requires_grad_()), x)
        x = x.detach() - 0.01 * slope.sign()


def gradients_at_other_weights(model):
    for _ in range(20):
        model.load_state_dict({name: p + 0.1 * torch.randn_like(p) for name, p in model.state_dict().items()})
        model.zero_grad()
        loss_of(model).backward()


def warm_up_before_the_optimizer(model):
    for _ in range(10):
        model.zero_grad()
        loss_of(model).backward()
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(10):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()


def many_passes_in_one_step(model):
    optimizer = torch.optim.LBFGS(model.parameters(), 1e-3, 230, 230, 0, 0, history_size=1)
    x = torch.randn(8, 4)

    def closure():
        optimizer.zero_grad()
        (loss := loss_of(model, x)).backward()
        return loss

    optimizer.step(closure)


def first_order_meta_learning(model):
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(2):
        steps = by_hand(learner := copy.deepcopy(model))
        for _ in range(20):
            next(steps)
        for p, learned in zip(model.parameters(), learner.parameters(), strict=True):
            p.grad = p.data - learned.data
        optimizer.step()


@pytest.mark.parametrize(
    "program",
    [
        long_accumulation,
        attribution,
        gradients_of_each_sample,
        attack,
        attack_on_a_frozen_model,
        targeted_attack,
        gradients_at_other_weights,
        warm_up_before_the_optimizer,
        many_passes_in_one_step,
        first_order_meta_learning,
    ],
)
def test_a_program_that_only_looks_like_one_hears_nothing(auto, caplog, program):
    session = auto()
    torch.manual_seed(0)
    program(mlp())
    assert not caplog.records
    assert "not guarded" not in str(session)
