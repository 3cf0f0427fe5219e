"""Healthy programs, and ones with a few bad rows, that a guard could easily make worse."""

import contextlib
import copy
import functools
import gc
import math
import signal
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.data import DataLoader, IterableDataset

import surefoot
from surefoot import Guard
from tests.auto.programs import mlp, weights_after
from tests.auto.test_loops import model_and_optimizer, train


def rare_class():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    criterion = nn.BCEWithLogitsLoss(pos_weight=torch.tensor(1e4))
    for step in range(200):
        y = torch.zeros(8)
        y[0] = step % 40 == 39
        optimizer.zero_grad()
        criterion(model(torch.randn(8, 4) + y[:, None])[:, 0], y).backward()
        optimizer.step()
    return [model]


def test_the_spikes_of_a_rare_class_are_applied(auto):
    expected = weights_after(rare_class)
    session = auto()
    assert torch.equal(weights_after(rare_class), expected)
    assert "spike" in str(session)


def test_a_warning_runs_neither_the_dataset_nor_the_collate_function_again(auto, capsys):
    def collate(rows):
        print("collated")
        return torch.stack(rows)

    session, model, rows = auto(), nn.Linear(4, 1), torch.randn(80, 4)
    optimizer = torch.optim.SGD(model.parameters())
    rows[75] *= 1e4
    for x in DataLoader(rows, 4, collate_fn=collate):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    assert session.guards[0].incidents[0].diagnosis.batch_indices == [72, 73, 74, 75]
    assert capsys.readouterr().out == "collated\n" * 20


@pytest.mark.parametrize("kind", [torch.optim.Adam, type("OwnAdam", (torch.optim.Adam,), {})])
def test_a_script_can_read_its_gradients_after_a_skipped_update(auto, kind):
    auto(drop_samples=False)
    model = mlp()
    train(model, kind(model.parameters()), bad=2)
    assert [parameter.grad.norm() for parameter in model.parameters()] == [0] * 4


def test_replays_leave_the_attributes_of_parameters_as_they_were(auto):
    """Opacus counts forward passes there."""

    def count(layer, *_):
        layer.weight.passes += 1

    auto()
    model, optimizer = model_and_optimizer()
    model[0].weight.passes = 0
    model[0].register_forward_hook(count)
    train(model, optimizer, 5, bad=2)
    assert (model[0].weight.passes, surefoot.load_incidents("incidents")[0].diagnosis.op) == (5, "div")


def learning_rate_after(epoch_loss, bad):
    model, optimizer = model_and_optimizer()
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=1)
    for epoch in range(8):
        train(model, optimizer, bad=bad)
        scheduler.step(epoch_loss(epoch))
    return optimizer.param_groups[0]["lr"]


@pytest.mark.parametrize("drop_samples", [True, False])
def test_a_plateau_scheduler_is_held_when_its_metric_includes_a_bad_batch(auto, caplog, drop_samples):
    auto(drop_samples=drop_samples)
    assert learning_rate_after(lambda _: math.nan, bad=1) == 1e-3
    assert sum("ReduceLROnPlateau was held" in message for message in caplog.messages) == 1


@pytest.mark.parametrize(("epoch_loss", "bad"), [(1.0, 1), (math.nan, None)])
def test_it_is_not_held_on_a_real_plateau_or_for_a_nan_of_other_origin(auto, epoch_loss, bad):
    expected = learning_rate_after(lambda _: epoch_loss, None)
    auto()
    assert learning_rate_after(lambda _: epoch_loss, bad) == expected < 1e-3


@pytest.fixture
def without_collections(monkeypatch):
    train(*model_and_optimizer())  # torch's first step imports modules, which keeps its frames in a cycle
    monkeypatch.setattr(gc, "collect", lambda *_: 0)
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("on_fault", ["skip", "rollback"])
@pytest.mark.parametrize("kind", [torch.optim.Adam, type("OwnAdam", (torch.optim.Adam,), {})])
def test_a_deleted_model_is_freed_at_once(auto, without_collections, kind, on_fault):
    auto(on_fault=on_fault)
    for _ in range(3):
        model = mlp()
        optimizer = kind(model.parameters())
        train(model, optimizer, 20)
        parts = [model, optimizer, *model.parameters(), optimizer.state[model[0].weight]["exp_avg"]]
        references = list(map(weakref.ref, parts))
        del model, optimizer, parts
        assert [each() for each in references] == [None] * 7


def test_a_model_may_override_named_parameters(auto, caplog):
    class Objective(nn.Linear):
        def named_parameters(self, prefix="", recurse=True):
            yield from super().named_parameters(prefix=prefix, recurse=recurse)

    auto()
    model = Objective(4, 1)
    optimizer = torch.optim.Adam(model.parameters())
    train(model, optimizer, 20)
    assert not caplog.records
    train(model, optimizer, bad=1)
    assert not any(record.exc_info for record in caplog.records)
    (incident,) = surefoot.load_incidents("incidents")
    assert any(path.name.startswith("weights") for path in incident.directory.iterdir())


def test_an_earlier_model_in_a_notebook_stays_out_of_the_next_run(auto, caplog):
    baseline = model_and_optimizer()
    train(*baseline)
    session = auto()
    train(*model_and_optimizer(), 200)
    outcome, checked = str(session).splitlines()
    assert outcome == "surefoot: guarded Sequential (SGD) for 200 steps: nothing was reported."
    assert checked.startswith("surefoot: checked: NaN and infinity, ")
    assert checked.endswith(". Other mistakes would go unnoticed.")
    assert ("optimizer settings" in checked, "loss scaler" in checked) == (True, False)
    assert not caplog.records


class LargeBatches(IterableDataset):
    """Counts how many of its batches are alive. They are past every budget, and take no memory until they are read."""

    def __init__(self):
        self.alive, self.most = weakref.WeakSet(), 0

    def __iter__(self):
        for _ in range(12):
            self.most = max(self.most, len(self.alive) + 1)
            batch = torch.empty(2, 24 * 2**20)
            batch[:, :4] = torch.randn(2, 4)
            self.alive.add(batch.untyped_storage())
            yield batch
            del batch


class FirstColumns(nn.Linear):
    def forward(self, x):
        return super().forward(x[:, :4])


def most_batches_alive(*, is_guarded, watch, loader, accumulate):
    model, batches = FirstColumns(4, 1), LargeBatches()
    optimizer = torch.optim.Adam(model.parameters())
    source = DataLoader(batches, batch_size=None) if loader else batches
    if is_guarded:
        guard = Guard(model, optimizer, on_fault="skip")
        source = guard.watch(source) if watch else source
    for index, x in enumerate(source, 1):
        model(x).square().mean().backward()
        if index % accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
    return batches.most


@pytest.mark.parametrize("accumulate", [1, 4])
@pytest.mark.parametrize("loader", [False, True])
@pytest.mark.parametrize("watch", [False, True])
def test_the_guard_keeps_at_most_one_large_batch_more_than_the_loop(watch, loader, accumulate):
    settings = {"watch": watch, "loader": loader, "accumulate": accumulate}
    assert most_batches_alive(is_guarded=True, **settings) <= most_batches_alive(is_guarded=False, **settings) + 1


def test_loading_the_guard_leaves_every_rng_state_as_it_was():
    script = """
import random, sys, numpy, torch, surefoot
surefoot.auto(directory=None)
import torch._dynamo
states = lambda: (random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist())
model, rows = torch.nn.Linear(4, 1), torch.randn(8, 4)
before = states()
optimizer = torch.optim.SGD(model.parameters())
for _ in range(20):
    optimizer.zero_grad()
    model(rows).mean().backward()
    optimizer.step()
assert states() == before
assert "rich" not in sys.modules  # it draws a number, which the program's own import of it then would not
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    outcome, _checked = result.stderr.splitlines()
    assert (result.returncode, outcome) == (0, "surefoot: guarded Linear (SGD) for 20 steps: nothing was reported.")


def sampled(model, x):
    torch.multinomial(model(x).sigmoid(), 1)


def scored(model, x):
    torch.distributions.Normal(model(x), 1)


def clipped(model, x):
    model(x).sum().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1, error_if_nonfinite=True)


def repairs_after_an_error(attempt):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(6):
        x = torch.randn(8, 4)
        x[0, 0] = math.nan if step == 3 else 0
        try:
            attempt(model, x)
        except (ValueError, RuntimeError):
            x = x.nan_to_num()
        with contextlib.suppress(ValueError):
            scored(model, x / (step != 4) * 0)
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    return [model]


@pytest.mark.parametrize("attempt", [sampled, scored, clipped])
def test_an_error_that_the_program_handles_reaches_it(auto, attempt):
    program = functools.partial(repairs_after_an_error, attempt)
    expected = weights_after(program)
    session = auto()
    assert torch.equal(weights_after(program), expected)
    assert {incident.action for incident in surefoot.load_incidents("incidents")} == {"warn"}
    assert "stopped" not in str(session)


def test_a_handler_for_other_errors_or_one_that_raises_again_does_not_count(auto):
    session = auto()
    model, optimizer = model_and_optimizer()
    x = torch.full((8, 4), math.nan)
    try:
        scored(model, x)
    except KeyError:
        pytest.fail("no key is read")
    except ValueError as error:
        if "out of memory" not in str(error):
            raise
    model(x).sum().backward()
    optimizer.step()
    assert "1 skipped" in str(session)


@pytest.mark.parametrize("mode", [lambda: torch.device("meta"), FakeTensorMode])
def test_a_dry_run_is_left_alone(auto, mode):
    session = auto()
    with mode():
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters())
        model(torch.randn(8, 4)).sum().backward()
        optimizer.step()
    assert not session.guards
    assert type(torch.ones(1)) is torch.Tensor
    assert torch.ones(1).is_cpu


def test_a_default_device_ends_where_the_program_ends_it(auto):
    auto()
    model, optimizer = model_and_optimizer()
    train(model, optimizer)
    with torch.device("meta"):
        mlp()(torch.ones(2, 4))
    assert torch.ones(1).is_cpu
    torch.set_default_device("meta")
    try:
        assert mlp()(torch.ones(2, 4)).is_meta
    finally:
        torch.set_default_device(None)
    assert torch.ones(1).is_cpu


def test_a_deleted_teacher_is_freed_while_the_student_trains_on(auto, without_collections):
    session = auto()
    (model, optimizer), teacher = model_and_optimizer(), mlp().requires_grad_(False)
    for x in torch.randn(20, 8, 4):
        optimizer.zero_grad()
        (model(x) - teacher(x)).square().mean().backward()
        optimizer.step()
    weight = weakref.ref(teacher[0].weight)
    del teacher
    assert weight() is None
    train(model, optimizer, bad=0)
    assert session.guards[0].incidents[-1].diagnosis.op == "div"


def test_a_deleted_shard_of_the_data_is_freed(auto, without_collections):
    auto()
    model, optimizer = model_and_optimizer()
    shard = torch.zeros(2**21, 4)
    for start in range(0, 160, 8):
        optimizer.zero_grad()
        model(shard[start : start + 8]).square().mean().backward()
        optimizer.step()
    storage = weakref.ref(shard.untyped_storage())
    del shard
    assert storage() is None


def test_models_that_were_built_together_are_freed_one_by_one(auto, without_collections):
    session = auto()
    folds = [model_and_optimizer() for _ in range(3)]
    while folds:
        train(*folds[0], 5, bad=2)
        weight = weakref.ref(folds[0][0][0].weight)
        del folds[0]
        assert weight() is None
    assert str(session).count("5 steps: 1 of 40 rows dropped") == 3


def test_a_model_that_holds_its_optimizer_is_freed_by_a_collection(auto):
    auto()
    model, optimizer = model_and_optimizer()
    model.optimizer = optimizer
    train(model, optimizer, 5)
    weight = weakref.ref(model[0].weight)
    del model, optimizer
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize(
    "convert", [nn.Module.cpu, lambda model: model.load_state_dict(copy.deepcopy(model.state_dict()))]
)
def test_a_model_s_tensors_can_be_swapped_as_under_fsdp2(auto, convert):
    session = auto()
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    optimizer = torch.optim.SGD(model.parameters())
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        for _ in range(2):
            train(model, optimizer, 2)
            assert model[0].weight.grad.norm() > 0
            convert(model)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert "4 steps: nothing was reported.\n" in str(session)


def test_a_layer_may_grow_in_place(auto, caplog):
    auto()
    model = nn.Linear(4, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(3):
        train(model, optimizer, 80)
        model.weight.data = torch.cat([model.weight.data, model.weight.data])
    assert not caplog.records


@pytest.mark.parametrize("target", ["_recording.tape.Tape.begin", "_checks.history.History.note_update"])
def test_an_error_from_a_signal_handler_reaches_the_program(auto, monkeypatch, target):
    def time_out(*_):
        raise TimeoutError

    auto()
    model, optimizer = model_and_optimizer()
    train(model, optimizer)
    monkeypatch.setattr(f"surefoot.{target}", lambda *_: signal.raise_signal(signal.SIGUSR1))
    before = signal.signal(signal.SIGUSR1, time_out)
    try:
        with pytest.raises(TimeoutError):
            train(model, optimizer)
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_a_handler_for_every_error_counts_only_inside_the_loop(auto):
    session, caught = auto(), []
    model, optimizer = model_and_optimizer()
    x = torch.full((8, 4), math.nan)
    try:
        for _ in range(2):
            try:
                scored(model, x)
            except Exception:
                caught.append("inside")
            scored(model, x)
            model(x).sum().backward()
            optimizer.step()
    except Exception:
        caught.append("around")
    session.close()
    assert caught == ["inside"] * 2
    assert "2 skipped" in str(session)


REJECTIONS = (KeyError, ValueError)


@contextlib.contextmanager
def noting(caught):
    try:
        yield
    except ValueError:
        caught.append(1)


class Noting:
    def __init__(self, caught):
        self.caught = caught

    def __enter__(self):
        pass

    def __exit__(self, kind, *_):
        self.caught += [1] * bool(kind)
        return kind is ValueError


def by_a_variable(attempt, caught):
    try:
        attempt()
    except REJECTIONS:
        caught.append(1)


def by_a_generator(attempt, caught):
    with noting(caught):
        attempt()


def by_a_class(attempt, caught):
    with Noting(caught):
        attempt()


def by_its_message(attempt, caught):
    try:
        attempt()
    except ValueError as error:
        if "invalid values" not in str(error):
            raise
        caught.append(1)


def up_to_a_limit(attempt, caught):
    try:
        attempt()
    except ValueError:
        caught.append(1)
        if len(caught) > 3:
            raise


def around_an_inner_loop(attempt, caught):
    try:
        for _ in range(2):
            attempt()
    except Exception:
        caught.append(1)


@pytest.mark.parametrize(
    "handle", [by_a_variable, by_a_generator, by_a_class, by_its_message, up_to_a_limit, around_an_inner_loop]
)
def test_each_kind_of_handler_gets_its_error(auto, handle):
    session, caught = auto(), []
    model, optimizer = model_and_optimizer()
    for _ in range(2):
        handle(lambda: scored(model, torch.full((8, 4), math.nan)), caught)
        model(torch.ones(8, 4)).sum().backward()
        optimizer.step()
    assert (caught, "skipped" in str(session), "stopped" in str(session)) == ([1, 1], False, False)
