"""A skip is exact for optimizers that act even when every gradient is None."""

import copy
import importlib.util
import math

import pytest
import torch
from torch import nn, optim

from surefoot import Guard
from tests.guard.rigs import plain


class FillingMuon(optim.Optimizer):
    """Takes a missing gradient for zero, so its momentum would go on moving the weights."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.02})

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure() if closure else None
        group = self.param_groups[0]
        group["step"] = group.get("step", 0) + 1
        for p in group["params"]:
            gradient = torch.zeros_like(p) if p.grad is None else p.grad
            momentum = self.state[p].setdefault("momentum", torch.zeros_like(p)).lerp_(gradient, 0.1)
            p.sub_(momentum / (momentum.norm() + 1e-7), alpha=group["lr"])
        return loss


class Lookahead(optim.Optimizer):
    def __init__(self, parameters):
        self.optimizer = optim.Adam(parameters)
        self.param_groups, self.state, self.defaults = self.optimizer.param_groups, self.optimizer.state, {}
        self.slow, self.count = [p.detach().clone() for p in self.param_groups[0]["params"]], 0

    def zero_grad(self):
        self.optimizer.zero_grad()

    def step(self, closure=None):
        loss = self.optimizer.step(closure)
        self.count += 1
        for slow, fast in zip(self.slow, self.param_groups[0]["params"], strict=True) if self.count % 2 else ():
            fast.data.copy_(slow.lerp_(fast.data, 0.5))
        return loss


class SAM(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.base_optimizer = optim.SGD(self.param_groups, lr=0.01, momentum=0.9)

    @torch.no_grad()
    def first_step(self):
        for p in self.param_groups[0]["params"]:
            self.before = getattr(self, "before", {}) | {p: p.clone()}
            p.add_(p.grad, alpha=0.05)
        self.zero_grad()

    @torch.no_grad()
    def second_step(self):
        for p, before in self.before.items():
            p.copy_(before)
        self.base_optimizer.step()

    def step(self, closure):
        self.first_step()
        closure()
        self.second_step()


def plain_step(optimizer, closure):
    closure()
    optimizer.step()


def step_with_closure(optimizer, closure):
    optimizer.step(closure)


def sam_in_two_steps(optimizer, closure):
    closure()
    optimizer.first_step()
    closure()
    optimizer.second_step()


def sam_with_closure(optimizer, closure):
    closure()
    optimizer.step(closure)


def assert_skips_exactly(make_optimizer, step=plain_step, watched=False):
    def train(batches, guarded):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
        optimizer = make_optimizer(model)
        getattr(optimizer, "train", lambda: None)()
        guard = Guard(model, optimizer, on_fault="skip", directory=None, replays=0) if guarded else None
        for x in guard.watch(batches) if guard and watched else batches:

            def closure(x=x):
                optimizer.zero_grad()
                loss = model(x).square().mean()
                loss.backward(create_graph=getattr(optimizer, "is_second_order", False))
                return loss

            step(optimizer, closure)
        groups = [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]
        return plain([model.state_dict(), list(optimizer.state.values()), groups]), guard

    batches = list(torch.randn(8, 8, 4, generator=torch.Generator().manual_seed(1)))
    state, guard = train([batches[0] * math.nan, *batches[:4], batches[0] * math.nan, *batches[4:]], guarded=True)
    guard.close()
    assert state == train(batches, guarded=False)[0]
    assert [(incident.step, incident.action) for incident in guard.incidents] == [(0, "skip"), (5, "skip")]


@pytest.mark.parametrize("watched", [False, True])
@pytest.mark.parametrize(
    ("kind", "step"),
    [
        (FillingMuon, plain_step),
        (FillingMuon, step_with_closure),
        (Lookahead, plain_step),
        (Lookahead, step_with_closure),
        (SAM, sam_in_two_steps),
        (SAM, sam_with_closure),
    ],
)
def test_common_kinds(kind, step, watched):
    assert_skips_exactly(lambda model: kind(list(model.parameters())), step, watched)


def test_schedule_free():
    schedulefree = pytest.importorskip("schedulefree")
    for kind in (schedulefree.AdamWScheduleFree, schedulefree.SGDScheduleFree, schedulefree.RAdamScheduleFree):
        assert_skips_exactly(lambda model, kind=kind: kind(model.parameters(), lr=0.01))


@pytest.mark.skipif(not importlib.util.find_spec("torchvision"), reason="timm needs torchvision")
@pytest.mark.filterwarnings("ignore")
def test_all_that_timm_ships():
    timm = pytest.importorskip("timm.optim")
    names = [name for name in timm.list_optimizers() if not name.startswith(("fused", "bnb"))]  # those need CUDA
    failures = {}
    for name in [*names, "lookahead_adamw"]:
        try:
            with torch.compiler.set_stance("force_eager"):  # Kron would compile its kernels, for minutes
                assert_skips_exactly(lambda model, name=name: timm.create_optimizer_v2(model, name, lr=0.01))
        except Exception as error:
            failures[name] = repr(error)[:200]
    assert (failures, len(names) > 50) == ({}, True)


@pytest.mark.parametrize("scheduler_first", [False, True])
def test_a_scheduler_and_a_copy_of_the_optimizer_do_not_notice_the_guard(scheduler_first, recwarn):
    model = nn.Linear(1, 1)
    optimizer = FillingMuon(model.parameters())
    scheduler = optim.lr_scheduler.StepLR(optimizer, 1) if scheduler_first else None
    guard = Guard(model, optimizer, on_fault="skip", directory=None)
    scheduler = scheduler or optim.lr_scheduler.StepLR(optimizer, 1)
    for x in (math.nan, 1.0):
        plain_step(optimizer, lambda x=x: model(torch.tensor([x])).backward())
        scheduler.step()
    copy.deepcopy(optimizer).step()
    assert (scheduler.last_epoch, optimizer.param_groups[0]["step"], guard.counts["steps"]) == (1, 1, 2)
    assert not recwarn
