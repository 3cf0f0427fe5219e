import copy

import pytest
import torch
from torch import optim

from surefoot._state.copies import copied_bytes
from surefoot._state.optimizer import SavedUpdate, inner_optimizers, state_tensors, state_to_come
from tests.guard.rigs import plain
from tests.recovery.runs import Run, loss_fn, mlp


class Wrapper(optim.Optimizer):
    """Keeps state in each place that optimizers outside torch do."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})
        self.base_optimizer = optim.Adam(self.param_groups)
        self.calls, self.slow = 0, {}

    @torch.no_grad()
    def step(self, closure=None):
        self.base_optimizer.step()
        self.calls += 1
        self.state["k"] = self.state.get("k", 0) + 1
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            for parameter in group["params"]:
                slow = self.slow.setdefault(parameter, parameter.clone())
                parameter.lerp_(slow.lerp_(parameter, 0.5), 1 / (self.calls + self.state["k"] + group["step"]))


def lookahead(parameters):
    return pytest.importorskip("timm.optim").Lookahead(optim.Adam(parameters, lr=0.01))


def schedule_free(parameters):
    optimizer = pytest.importorskip("schedulefree").AdamWScheduleFree(parameters, lr=0.01)
    optimizer.train()
    return optimizer


def eight_bit(parameters):
    return pytest.importorskip("torchao.optim").AdamW8bit(parameters, lr=1e-4)


OPTIMIZERS = {function.__name__: function for function in (Wrapper, lookahead, schedule_free, eight_bit)}


@pytest.fixture(params=OPTIMIZERS.values(), ids=OPTIMIZERS)
def build(request):
    def build():
        model = mlp(1024 if request.param is eight_bit else 8)  # torchao quantizes from 4,096 values
        return model, request.param(list(model.parameters()))

    with torch.compiler.set_stance("force_eager"):
        yield build


def updated(model, optimizer, steps):
    for x in torch.randn(steps, 16, 4, generator=torch.Generator().manual_seed(1)):
        optimizer.zero_grad()
        loss_fn(model, x).backward()
        optimizer.step()
    return plain(model.state_dict())


@pytest.mark.parametrize("earlier", [0, 4])
def test_a_saved_update_can_be_put_back_again_and_again(build, earlier):
    model, optimizer = build()
    updated(model, optimizer, earlier)
    saved = SavedUpdate(optimizer, None)
    expected = updated(model, optimizer, 7)
    for _ in range(2):
        saved.restore(optimizer)
        assert updated(model, optimizer, 7) == expected


@pytest.mark.parametrize("folder", [None, "snapshots"])
def test_training_goes_on_from_a_rollback_as_it_would_have_from_the_snapshot(build, folder):
    reference = Run(*build(), on_divergence="ignore").train(20)
    run = Run(*build(), on_divergence="ignore", snapshot_directory=folder)
    assert run.train(33).roll_back().restored_step == 20
    for each in (reference, run):
        each.guard.close()
    assert updated(run.model, run.optimizer, 7) == updated(reference.model, reference.optimizer, 7)


def test_a_schedule_free_optimizer_stays_in_training_mode():
    model = mlp()
    run = Run(model, schedule_free(model.parameters())).train(20)
    run.optimizer.eval()
    for x in run.guard.watch(torch.randn(1, 16, 4)):  # the snapshot is taken before this body runs
        run.optimizer.train()
        expected = copy.deepcopy(model)
        loss_fn(model, x).backward()
        run.optimizer.step()
    assert run.train(12).roll_back().restored_step == 20
    assert run.optimizer.param_groups[0]["train_mode"]
    assert plain(model.state_dict()) == plain(expected.state_dict())


def test_inner_optimizers_are_found_once_even_if_they_refer_back():
    wrapper = Wrapper(list(mlp().parameters()))
    wrapper.base_optimizer.outer, wrapper.again = wrapper, [wrapper.base_optimizer]
    assert inner_optimizers(wrapper) == [wrapper.base_optimizer]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        *[(kind, {}) for kind in (optim.SGD, optim.AdamW, optim.Adamax, optim.RAdam, optim.Adadelta, optim.ASGD)],
        (optim.SGD, {"momentum": 0.9}),
        (optim.Adam, {"amsgrad": True}),
        (optim.RMSprop, {"momentum": 0.9, "centered": True}),
    ],
)
def test_the_size_of_the_state_is_known_before_it_exists(kind, settings):
    model = mlp()
    optimizer = kind(model.parameters(), **settings)
    expected = copied_bytes(state_to_come(optimizer))
    updated(model, optimizer, 1)
    assert expected == sum(tensor.nbytes for tensor in state_tensors(optimizer) if tensor.dim())


def test_a_budget_with_no_room_for_adams_state_is_refused_at_once():
    with pytest.raises(ValueError, match="with the optimizer's state, and max_snapshot_bytes is 60,000"):
        Run(mlp(1000), max_snapshot_bytes=60_000)  # the weights take 24 kB


def test_a_budget_too_small_for_an_unknown_optimizer_is_refused_after_one_update():
    model = mlp(1000)
    run = Run(model, schedule_free(model.parameters()), max_snapshot_bytes=60_000).train(1)
    with pytest.raises(ValueError, match="max_snapshot_bytes is 60,000"):
        run.train(1)
