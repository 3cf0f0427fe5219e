"""Healthy programs, and ones with a few bad rows, that a guard could easily make worse."""

import gc
import math
import weakref

import pytest
import torch
from torch import nn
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
    auto()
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


def test_a_plateau_scheduler_is_held_when_its_metric_includes_a_skipped_step(auto, caplog):
    auto()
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
    assert str(session) == "surefoot: guarded Sequential (SGD) for 200 steps: no faults."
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
