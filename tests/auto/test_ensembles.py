"""Independent models that share one backward pass, of which one diverges."""

import torch
from torch import nn

import surefoot
from tests.auto.programs import mlp


def train(guard=lambda model, optimizer: None, rates=(1e4, 0.01)):
    """Return the models, and whether the one with the low rate has moved in each step."""
    torch.manual_seed(0)
    models = [nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)) for _ in rates]
    optimizers = [torch.optim.SGD(model.parameters(), rate) for model, rate in zip(models, rates, strict=True)]
    _guards, moved, healthy = list(map(guard, models, optimizers)), [], models[rates.index(0.01)]
    for x in torch.randn(9, 2, 4):
        before = healthy[0].weight.clone()
        for optimizer in optimizers:
            optimizer.zero_grad()
        sum((model(x) - x[:, :1]).square().mean() for model in models).backward()
        for optimizer in optimizers:
            optimizer.step()
        moved.append(not torch.equal(before, healthy[0].weight))
    return [nn.utils.parameters_to_vector(model.parameters()) for model in models], moved


def test_with_a_guard_each_the_healthy_one_ends_on_the_same_weights():
    (diverged, expected), _ = train()
    assert not diverged.isfinite().all()
    (kept, healthy), _ = train(lambda *run: surefoot.Guard(*run, on_fault="skip", drop_samples=True, directory=None))
    assert kept.isfinite().all()
    assert torch.equal(healthy, expected)


def test_under_auto_the_healthy_one_loses_three_steps_whichever_comes_first(auto):
    auto(directory=None)
    for rates in [(1e4, 0.01), (0.01, 1e4)]:
        weights, moved = train(rates=rates)
        assert torch.cat(weights).isfinite().all()
        assert (moved.count(False), moved[-3:]) == (3, [True] * 3)


def test_a_stretch_of_bad_data_leaves_the_models_under_one_guard(auto):
    session, models = auto(directory=None), [mlp(), mlp()]
    optimizers = [torch.optim.SGD(model.parameters()) for model in models]
    for step, x in enumerate(torch.randn(7, 2, 4)):
        sum(model(x * (torch.nan if 2 <= step < 6 else 1)).square().mean() for model in models).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert [guard.counts["skips"] for guard in session.guards] == [4]
