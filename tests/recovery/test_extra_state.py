import gc

import pytest
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from surefoot import Guard
from tests.guard.rigs import plain
from tests.recovery.runs import ROLLBACK, Run, loss_fn, mlp

UPDATE_PARAMETERS = AveragedModel.update_parameters


def of_torch(model):
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    return average, lambda: average.update_parameters(model)


def of_timm(name):
    def build(model):
        average = getattr(pytest.importorskip("timm.utils"), name)(model, decay=0.9)
        return getattr(average, "ema", average), lambda: average.update(model=model)

    return build


def of_diffusers(model):
    average = pytest.importorskip("diffusers.training_utils").EMAModel(model.parameters(), decay=0.9)
    return average, lambda: average.step(model.parameters())


AVERAGES = {"torch": of_torch, "diffusers": of_diffusers}
AVERAGES |= {name: of_timm(name) for name in ("ModelEma", "ModelEmaV2", "ModelEmaV3")}


def averaged(build, **options):
    """Return a run, its average, which is made after the guard, and a list of the average's states."""
    run = Run(**options)
    average, update = build(run.model)
    states = [plain(average.state_dict())]
    run.after_update = lambda: (update(), states.append(plain(average.state_dict())))
    return run, average, states


@pytest.mark.parametrize("build", AVERAGES.values(), ids=AVERAGES)
@pytest.mark.parametrize(("steps", "restored"), [(15, 0), (35, 20)])
def test_an_average_of_this_model_goes_back_with_it(build, steps, restored):
    run, average, states = averaged(build)
    assert run.train(steps).roll_back().restored_step == restored
    assert plain(average.state_dict()) == states[restored] != states[steps]


def test_the_average_of_an_identical_other_model_is_left_alone():
    run, other = Run(), mlp()
    average, update = of_torch(other)
    run.after_update = lambda: (other.load_state_dict(run.model.state_dict()), update())
    run.train(35).roll_back()
    assert average.n_averaged == 35


def test_a_new_process_gets_the_average_back_before_its_first_update():
    run, _, states = averaged(of_torch, snapshot_directory="snapshots")
    run.train(21).guard.close()
    resumed, average, _ = averaged(of_torch, snapshot_directory="snapshots")
    assert resumed.guard.restore_latest() == 20
    resumed.train(1)
    assert average.n_averaged == 21
    assert average.module[2].bias.item() == pytest.approx(states[21]["module.2.bias"][0], abs=1e-3)


def test_an_average_that_the_budget_has_no_room_for_is_named():
    model = mlp(1000)  # 24 kB, so 72 kB with Adam's state
    run, average, _ = averaged(of_torch, model=model, max_snapshot_bytes=100_000, on_divergence="ignore")
    assert "AveragedModel was NOT restored" in run.train(35).roll_back().message
    assert (run.is_back_at(20), average.n_averaged) == (True, 35)


def test_closing_the_last_guard_unwraps_the_libraries():
    gc.collect()  # guards of earlier tests
    run = Run().train(1)
    assert AveragedModel.update_parameters is not UPDATE_PARAMETERS
    run.guard.close()
    assert AveragedModel.update_parameters is UPDATE_PARAMETERS


class Queue:
    """Like many hand-written classes, it hands out its own state and adopts what it is given."""

    def __init__(self):
        self.state = {"items": [], "total": torch.zeros(())}

    def push(self):
        self.state["items"].append(torch.ones(2))
        self.state["total"] += 1

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


@pytest.mark.parametrize("folder", [None, "snapshots"])
def test_extra_state_is_restored_and_never_writes_to_the_snapshot(folder):
    queue = Queue()
    run = Run(extra_state=[queue], snapshot_directory=folder, max_snapshot_bytes=20_000)
    run.after_update = queue.push
    for steps in (25, 3):
        assert run.train(steps).roll_back().restored_step == 20
        assert len(queue.state["items"]) == queue.state["total"] == 20


def test_extra_state_that_refuses_its_old_state_is_named():
    memory = torch.nn.Embedding(3, 2)
    run = Run(extra_state=[memory]).train(35)
    memory.weight.data = torch.zeros(5, 2)
    assert "Embedding was NOT restored: its load_state_dict raised" in run.roll_back().message


def test_a_one_line_guard_restores_an_average_and_ends_the_schedule():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    guard = Guard(model, optimizer, directory=None, **ROLLBACK)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 150)
    average, update = of_torch(model)
    for step, x in enumerate(torch.randn(150, 16, 4)):
        if step == 95:
            model[2].bias.data.add_(100)
        optimizer.zero_grad()
        loss_fn(model, x).backward()
        optimizer.step()
        scheduler.step()
        update()
    (rollback,) = [incident for incident in guard.incidents if incident.action == "rollback"]
    assert average.n_averaged == 150 - (rollback.step - rollback.restored_step)
    assert average.module[2].bias.abs() < 1
    assert scheduler.last_epoch >= 149
