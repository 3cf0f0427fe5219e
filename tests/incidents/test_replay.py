import copy
import os
import random
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import distributed, nn

from surefoot import Diagnosis, Guard, IncidentError, diagnose, load_incidents
from surefoot._incidents import IncidentStore
from tests.incidents.builders import incident, scene


class Net(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.linear, self.norm, self.drop = nn.Linear(3, width), nn.BatchNorm1d(width), nn.Dropout()
        self.register_buffer("offset", torch.zeros(()), persistent=False)

    def forward(self, x):
        return self.drop(self.norm(self.linear(x / x.sum(1, keepdim=True)))) + self.offset


def loss_fn(model, batch):
    return model(batch).square().mean()


def bad_batch():
    return torch.rand(8, 3).index_fill(0, torch.tensor(5), 0)


def save(batch, model, optimizers=(), phase=None, **options):
    fault = incident(diagnosis=Diagnosis(phase=phase))
    IncidentStore("incidents", **options).save(fault, scene(batch, model, optimizers))
    return load_incidents(fault.directory)[0]


def half_adam(model, eps=1e-8):
    return torch.optim.Adam(model.parameters(), eps=eps)


@pytest.fixture
def process_group():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


def test_a_fault_replays_in_a_new_process():
    save(bad_batch(), Net())
    code = """
import surefoot
from tests.incidents.test_replay import Net, loss_fn
found = surefoot.load_incidents("incidents")[0].replay(Net(), loss_fn)
print(found.phase, found.op, found.samples)
"""
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment) == b"forward div [5]\n"


def test_a_cured_fault_replays_as_healthy():
    saved = save(bad_batch(), Net())
    assert saved.replay(Net(), loss_fn) is not None
    assert saved.replay(Net(), lambda model, batch: loss_fn(model, batch + 1e-6)) is None


def test_the_step_sees_the_stored_weights_buffers_modes_and_generators():
    seen = []

    def noisy_loss(model, batch):
        loss = loss_fn(model, batch) + random.gauss() + np.random.randn()
        seen.append((loss.item(), model.linear.bias.requires_grad))
        return loss

    model, batch = Net(), torch.rand(8, 3)
    model(batch)
    model.offset += 3
    model.norm.eval()
    model.linear.bias.requires_grad_(False)
    saved = save(batch, model)
    noisy_loss(model, batch)
    assert saved.replay(Net().eval(), noisy_loss) is None
    assert set(seen) == {seen[0]}
    assert len(seen) > 1


@pytest.mark.parametrize("fails", [False, True])
def test_the_callers_model_optimizer_and_generators_are_left_as_they_were(fails):
    def trained(lr):
        model = Net()
        optimizer = torch.optim.Adam(model.parameters(), lr=lr)
        loss_fn(model, torch.rand(8, 3)).backward()
        optimizer.step()
        return model, optimizer

    def state():
        tensors = [*model.parameters(), *model.buffers(), *(p.grad for p in model.parameters())]
        places = [(t.data_ptr(), t.requires_grad) for t in tensors], id(optimizer.param_groups[0])
        generators = torch.get_rng_state(), random.getstate()[1], np.random.get_state()[1:3]
        modes = [module.training for module in model.modules()]
        return (
            tensors,
            places,
            generators,
            modes,
            optimizer.state_dict()["state"],
            optimizer.param_groups[0]["lr"],
        )

    model, optimizer = trained(0.1)
    saved = save(torch.rand(8, 3), model, [optimizer])
    model, optimizer = trained(0.2)
    model.eval()
    before = copy.deepcopy(state())
    if fails:
        with pytest.raises(ZeroDivisionError):
            saved.replay(model, lambda model, batch: loss_fn(model, batch) + 1 / 0, optimizer=optimizer)
    else:
        saved.replay(model, loss_fn, optimizer=optimizer)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)


@pytest.mark.parametrize("wrapped_when", ["saved", "replayed"])
@pytest.mark.parametrize("wrapper", ["compile", "ddp"])
def test_wrappers_make_no_difference(wrapper, wrapped_when, process_group):
    def build(when):
        if when != wrapped_when:
            return Net()
        if wrapper == "ddp":
            return nn.parallel.DistributedDataParallel(Net())
        return torch.compile(Net(), backend="eager")

    model = build("saved")
    next(model.parameters()).data[0, 0] = torch.nan
    found = save(torch.rand(8, 3), model).replay(build("replayed"), loss_fn)
    assert found.phase == "parameter"
    assert found.tensor.endswith("linear.weight")


@pytest.mark.parametrize("key", [0, "generator"])
def test_a_list_or_dict_of_models_reaches_the_loss_as_it_was_given(key):
    def build():
        return [Net(), Net()] if key == 0 else {"generator": Net(), "critic": Net()}

    def first_loss(models, batch):
        assert type(models) in (list, dict)
        return loss_fn(models[key], batch)

    models = build()
    with Guard(models, torch.optim.SGD(models[key].parameters()), on_fault="skip") as guard:
        guard.step(bad_batch(), first_loss)
    assert guard.incidents[0].replay(build(), first_loss).samples == [5]


def test_tied_weights_are_stored_once_and_stay_tied():
    def build():
        model = nn.Sequential(nn.Linear(100, 100), nn.Linear(100, 100))
        model[1].weight = model[0].weight
        return model

    model, fresh = build(), build()
    model[0].weight.data[0, 0] = torch.nan
    saved = save(torch.ones(2, 100), model)
    assert (saved.directory / "weights.safetensors").stat().st_size < 50_000
    assert saved.replay(fresh, loss_fn).phase == "parameter"
    assert fresh[0].weight is fresh[1].weight
    assert fresh[0].weight.isfinite().all()


def test_a_buffer_that_starts_as_none_gets_its_stored_value():
    model, fresh = Net(), Net()
    model.offset.fill_(torch.nan)
    fresh.offset = None
    assert save(torch.rand(8, 3), model).replay(fresh, loss_fn).tensor == "offset"
    assert fresh.offset is None


def test_casts_that_autocast_remembers_do_not_hide_the_stored_weights():
    model, fresh, batch = Net(), Net(), torch.rand(8, 3)
    model.linear.weight.data.fill_(1e6)
    saved = save(batch, model)
    with torch.autocast("cpu", dtype=torch.float16):
        fresh(batch)
        assert saved.replay(fresh, loss_fn) is not None
        assert fresh(batch).isfinite().all()


def test_a_fault_in_the_update_replays_and_a_cure_can_be_tried():
    model, fresh = nn.Embedding(5, 2).half(), nn.Embedding(5, 2).half()
    saved = save(torch.tensor([0, 1]), model, [half_adam(model)], phase="optimizer")
    assert saved.replay(fresh, loss_fn, optimizer=half_adam(fresh)).phase == "optimizer"
    assert saved.replay(fresh, loss_fn, optimizer=half_adam(fresh, eps=1e-3)) is None
    with pytest.raises(IncidentError, match="optimizer=optimizer"):
        saved.replay(fresh, loss_fn)
    with pytest.raises(IncidentError, match=r"The run had Adam over 1 .* and this is SGD over 1"):
        saved.replay(fresh, loss_fn, optimizer=torch.optim.SGD(fresh.parameters()))


@pytest.mark.parametrize(("momentum", "lr", "fault"), [(1e38, 10.0, True), (1.0, 10.0, False), (1e38, 0.1, False)])
def test_the_update_uses_the_stored_state_and_learning_rate_of_the_matching_optimizer(momentum, lr, fault):
    model, fresh = nn.Linear(3, 2), nn.Linear(3, 2)
    optimizers = [torch.optim.SGD([p], lr=lr, momentum=0.9) for p in (model.weight, model.bias)]
    optimizers[1].state[model.bias]["momentum_buffer"] = torch.full((2,), momentum)
    saved = save(torch.rand(8, 3), model, optimizers, phase="optimizer")
    found = saved.replay(fresh, loss_fn, optimizer=torch.optim.SGD([fresh.bias], lr=1e-3, momentum=0.9))
    assert (found is not None) == fault


@pytest.mark.parametrize(
    ("other", "complaint"),
    [
        (
            lambda: Net(width=5),
            r"linear.weight was float32\[4, 3\] and is now float32\[5, 3\]; .* and 1 more",
        ),
        (lambda: Net().double(), r"is now float64\[4, 3\]"),
        (lambda: nn.Linear(3, 4), r"linear.weight was float32\[4, 3\] and is now absent"),
        (lambda: nn.ModuleDict({"linear": nn.Linear(3, 4), "norm": nn.LayerNorm(4)}), "no buffer offset"),
        (lambda: Net().to("meta"), "sharded or meta model"),
    ],
)
def test_the_wrong_model_is_refused_with_the_difference(other, complaint):
    with pytest.raises(IncidentError, match=complaint):
        save(bad_batch(), Net()).replay(other(), loss_fn)


def test_without_weights_the_model_is_still_checked_and_its_own_are_used(caplog):
    saved = save(bad_batch(), Net(width=5000), max_bytes=100_000)
    assert saved.replay(Net(width=5000), loss_fn).samples == [5]
    assert "has no weights" in caplog.text
    with pytest.raises(IncidentError, match="different model"):
        saved.replay(Net(), loss_fn)


def test_a_private_batch_must_be_supplied():
    batch = bad_batch()
    saved = save(batch, Net(), save_batch=False)
    with pytest.raises(IncidentError, match="save_batch was False"):
        saved.replay(Net(), loss_fn)
    assert saved.replay(Net(), loss_fn, batch=batch).samples == [5]


@pytest.mark.parametrize("keep", [0, 20, -1])
@pytest.mark.parametrize("name", ["setup", "batch", "weights", "optimizers"])
def test_a_truncated_file_is_named(name, keep):
    model = Net()
    optimizer = torch.optim.Adam(model.parameters())
    saved = save(bad_batch(), model, [optimizer])
    path = saved.directory / f"{name}.safetensors"
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(IncidentError, match=rf"{name}\.safetensors: it is truncated or damaged"):
        saved.replay(model, loss_fn, optimizer=optimizer)


def test_an_incident_with_nothing_to_replay_says_why():
    bare = incident()
    IncidentStore("incidents").save(bare)
    for subject, reason in [
        (bare, "has no setup"),
        (incident(), "not saved"),
        (incident(kind="spike"), "a spike"),
    ]:
        with pytest.raises(IncidentError, match=reason):
            subject.replay(Net(), loss_fn)


@pytest.mark.gpu
def test_a_fault_on_a_gpu_replays_on_a_gpu_and_on_a_cpu():
    saved = save(bad_batch().cuda(), Net().cuda())
    assert saved.replay(Net().cuda(), loss_fn).samples == saved.replay(Net(), loss_fn).samples == [5]


@pytest.mark.filterwarnings("ignore")
def test_every_sample_fault_replays_to_the_diagnosis_it_had(shared):
    def summary(found):
        return found.phase, found.op, found.module, found.lineno, found.path, found.tensor, found.samples

    for path in sorted(shared.glob("cases/faults/*.py")):
        build = runpy.run_path(str(path))["build"]
        model, optimizer, batch, case_loss = build()
        saved = save(batch, model, [optimizer])
        live = diagnose(model, batch, case_loss, optimizer=optimizer)
        model, optimizer, _, case_loss = build()
        assert summary(saved.replay(model, case_loss, optimizer=optimizer)) == summary(live), path.name
