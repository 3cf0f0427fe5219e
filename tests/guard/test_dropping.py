"""`drop_samples=True` in loops that know nothing of the guard."""

import math
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import surefoot
from surefoot import Guard, TrainingDiverged, all_finite
from surefoot._replay import Replays
from tests.devices import DEVICE
from tests.guard.rigs import seed_everything, state_of

ROWS, SIZE = 192, 16
BAD = [3, 40, 41, 100, 190]


class Loop:
    """Subclasses change one part. `without` are the rows that its loader leaves out of their batches."""

    accumulate, size = 1, SIZE

    def __init__(self, bad=BAD, without=()):
        seed_everything()
        self.x, self.y = torch.randn(ROWS, 5), torch.randint(4, (ROWS,))
        self.spoil(bad)
        batches = [[row for row in range(i, i + self.size) if row not in without] for i in range(0, ROWS, self.size)]
        self.loader = DataLoader(TensorDataset(self.x, self.y), batch_sampler=batches)
        self.model = self.build().to(DEVICE)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        self.losses = []

    def spoil(self, rows):
        self.x[rows, 1] = math.nan

    def build(self):
        return nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.1), nn.Linear(8, 4))

    def loss(self, x, y):
        return F.cross_entropy(self.model(x), y)

    def before_update(self):
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)

    def train(self, epochs=2, **options):
        options = options and {"on_fault": "skip", "directory": None} | options
        with Guard(self.model, self.optimizer, **options) if options else nullcontext() as self.guard:
            for _ in range(epochs):
                for index, (x, y) in enumerate(self.loader):
                    loss = self.loss(x.to(DEVICE), y.to(DEVICE))
                    (loss / self.accumulate).backward()
                    self.losses.append(loss.item())
                    if (index + 1) % self.accumulate == 0:
                        self.before_update()
                        self.optimizer.step()
                        self.optimizer.zero_grad()
        return self

    def state(self):
        return state_of(self.model, self.optimizer)

    def actions(self):
        return [incident.action for incident in self.guard.incidents if incident.action != "record"]


class Accumulating(Loop):
    accumulate = 3


class Standardises(nn.Module):
    def forward(self, x):
        return x / x.std(1, keepdim=True)


class BlankRows(Loop):
    def spoil(self, rows):
        self.x[rows] = 0

    def build(self):
        return nn.Sequential(Standardises(), super().build())


class BadGradients(Loop):
    def spoil(self, rows):
        self.x[rows, 0] = 0

    def loss(self, x, y):
        logits = self.model(x)
        return F.cross_entropy(logits, y) + 0.1 * (logits[:, 0] * x[:, 0]).abs().sqrt().mean()


class AccumulatesBadGradients(BadGradients):
    accumulate = 3


class DividesBySize(Loop):
    def loss(self, x, y):
        return F.cross_entropy(self.model(x.view(len(x), -1)), y, reduction="sum") / len(x)


class ClipsByValue(Loop):
    def before_update(self):
        nn.utils.clip_grad_value_(self.model.parameters(), 0.05)


class RaisesOnNaN(Loop):
    def loss(self, x, y):
        return F.binary_cross_entropy(self.model(x).sigmoid(), F.one_hot(y, 4).float())


class TimeFirst(Loop):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.GRU(1, 4)

        def forward(self, x):
            return self.rnn(x)[0][-1]

    build = Net

    def loss(self, x, y):
        return F.cross_entropy(self.model(x.T[..., None]), y)


class MasksMissingValues(Loop):
    """Every third row has a NaN that does no harm."""

    def spoil(self, rows):
        self.x[rows, 1] = self.x[::3, 4] = math.nan

    def loss(self, x, y):
        return super().loss(torch.cat([x[:, :4], x[:, 4:].nan_to_num()], 1), y)


class IndexesByRange(Loop):
    def loss(self, x, y):
        return -self.model(x).log_softmax(1)[range(len(y)), y].mean()


class HasAConstantAsLongAsItsBatch(Loop):
    size = 4
    class_weights = torch.tensor([1.0, 2.0, 0.5, 1.0])

    def build(self):
        return nn.Linear(5, 4)

    def loss(self, x, y):
        return F.cross_entropy(self.model(x), y, weight=self.class_weights.to(DEVICE))


class ReadsARetainedGradient(Loop):
    def loss(self, x, y):
        self.logits = self.model(x)
        self.logits.retain_grad()
        return F.cross_entropy(self.logits, y)

    def before_update(self):
        self.logits.grad.norm()


class Compiled(Loop):
    def build(self):
        return torch.compile(nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Linear(8, 4)), backend="eager")


LOOPS = Loop, Accumulating, BlankRows, BadGradients, AccumulatesBadGradients, DividesBySize, ClipsByValue, RaisesOnNaN
LOOPS += TimeFirst, MasksMissingValues, IndexesByRange, HasAConstantAsLongAsItsBatch, ReadsARetainedGradient, Compiled


@pytest.mark.parametrize("loop", LOOPS)
def test_the_run_equals_one_on_filtered_batches(loop):
    expected, run = loop(without=BAD).train(), loop().train(drop_samples=True)
    assert set(run.actions()) == {"drop"}
    assert run.state() == expected.state()
    assert run.guard.bad_samples == dict.fromkeys(BAD, 2)
    assert (run.guard.counts["dropped_samples"], run.guard.counts["skips"]) == (2 * len(BAD), 0)
    # The loop reads the first bad step's losses before its update, which is where they are first run again.
    assert run.losses[loop.accumulate :] == expected.losses[loop.accumulate :]
    assert DEVICE != "cpu" or all(map(math.isfinite, run.losses))


def test_the_message_and_the_summary_say_what_was_dropped():
    with surefoot.auto(directory=None) as session:
        run = Loop().train()
        first, second = session.guards[0].incidents[:2]
    assert "10 of 384 rows dropped; 24 of 24 updates made" in str(session)
    assert first.message == "Step 0 applied without 1 sample: the loss is NaN."
    assert (second.step, second.dropped, second.diagnosis.dataset_indices) == (2, 2, [40, 41])
    assert all_finite(run.model)


def test_an_outlier_is_dropped_where_spikes_are_skipped():
    class Regression(Accumulating):
        def spoil(self, rows):
            self.x[rows, 4] = 1e6

        def loss(self, x, y):
            return F.mse_loss(self.model(x * torch.tensor([1.0, 1, 1, 1, 0], device=DEVICE))[:, 0], x[:, 4])

        def before_update(self):
            pass

    expected, run = Regression([150], [150]).train(), Regression([150]).train(drop_samples=True, on_spike="skip")
    assert [(incident.kind, incident.action) for incident in run.guard.incidents] == [("spike", "drop")] * 2
    assert run.state() == expected.state()
    assert run.guard.bad_samples == {150: 2}


class NeedsItsSize(Accumulating):
    def build(self):
        return nn.Sequential(nn.Linear(5, 4), nn.Flatten(0), nn.Unflatten(0, (SIZE, 4)))


def test_a_micro_batch_that_cannot_be_divided_is_left_out():
    class Reference(NeedsItsSize):
        def loss(self, x, y):
            return super().loss(x.nan_to_num(), y) * x.isfinite().all()

    expected, run = Reference([20, 100]).train(), NeedsItsSize([20, 100]).train(drop_samples=True)
    assert run.state() == expected.state()
    assert run.guard.incidents[0].message.startswith("Step 0 applied without 1 of its 3 micro-batches")
    assert (run.guard.counts["dropped_samples"], run.guard.bad_samples) == (4 * SIZE, {20: 2, 100: 2})
    assert run.losses[3:] == expected.losses[3:]


@pytest.mark.parametrize("loop", [Loop, Accumulating])
def test_a_step_with_nothing_to_keep_is_skipped(loop):
    run = loop([0, *range(48, 96)]).train(1, drop_samples=True)
    assert run.actions() == ["drop"] + ["skip"] * (3 // loop.accumulate)
    assert run.guard.incidents[1].diagnosis.phase == "input"
    assert all_finite([run.model, run.optimizer])


def test_a_loop_that_edits_its_gradients_loses_only_its_first_bad_step():
    class Scales(Loop):
        def before_update(self):
            self.model[0].weight.grad.mul_(0.1)

    assert Scales().train(1, drop_samples=True).actions() == ["skip", "drop", "drop", "drop"]


class HarmlessLoss(Loop):
    def spoil(self, rows):
        self.x[rows, 0] = 0

    def loss(self, x, y):
        return super().loss(x, y) + (x[:, 0] / x[:, 0]).mean()


class RepairsGradients(Loop):
    def build(self):
        return nn.Linear(5, 4)

    def before_update(self):
        for parameter in self.model.parameters():
            parameter.grad.nan_to_num_(0, 0, 0)


@pytest.mark.parametrize("loop", [HarmlessLoss, RepairsGradients])
def test_nothing_is_dropped_from_a_run_that_is_fine_without_a_guard(loop):
    expected, run = loop().train(), loop().train(drop_samples=True)
    assert run.state() == expected.state()
    assert run.actions() == ["warn"]


def below_a_threshold(optimizer, loss):
    loss.backward()
    value = loss.item()
    if value < 100:
        optimizer.step()


def update_if_finite(optimizer, total):
    if total.isfinite():
        optimizer.step()


def in_a_helper(optimizer, total):
    total.backward()
    update_if_finite(optimizer, total)


@pytest.mark.parametrize("update", [below_a_threshold, in_a_helper])
def test_a_loop_that_skips_its_own_bad_steps_is_left_to_it(update):
    def train(guards):
        run = RepairsGradients()
        options = {"on_fault": "skip", "drop_samples": True, "directory": None}
        with Guard(run.model, run.optimizer, **options) if guards else nullcontext():
            for x, y in run.loader:
                run.optimizer.zero_grad()
                update(run.optimizer, run.loss(x.to(DEVICE), y.to(DEVICE)))
        return run.state()

    assert train(guards=True) == train(guards=False)


def test_a_layer_whose_gradient_the_loop_has_begun_to_discard_does_not_move():
    class Freezes(BadGradients):
        def before_update(self):
            super().before_update()
            if len(self.losses) > 3:
                self.model[0].weight.grad = None

    run, expected = Freezes([100, 190]).train(1, drop_samples=True), Freezes([]).train(1)
    assert run.actions() == ["skip", "drop"]
    assert torch.equal(run.model[0].weight, expected.model[0].weight)


def test_a_sample_of_two_backward_passes_is_counted_once():
    class TwoLosses(RepairsGradients):
        before_update = Loop.before_update

        def loss(self, x, y):
            logits = self.model(x)
            logits.square().mean().backward(retain_graph=True)
            return F.cross_entropy(logits, y)

    run = TwoLosses().train(drop_samples=True)
    assert run.guard.counts["dropped_samples"] == 2 * len(BAD)
    assert run.state() == TwoLosses(without=BAD).train().state()


def test_a_loss_scale_that_is_too_high_falls_although_every_step_has_a_bad_row():
    run = RepairsGradients(list(range(40, ROWS, 48)))
    scaler = torch.amp.GradScaler(DEVICE, init_scale=2.0**21)
    with Guard(run.model, run.optimizer, on_fault="skip", drop_samples=True, directory=None) as guard:
        for index, (x, y) in enumerate([*run.loader] * 4):
            with torch.autocast(DEVICE, torch.float16):
                loss = run.loss(x.to(DEVICE), y.to(DEVICE))
            scaler.scale(loss).backward()
            if index % 3 == 2:
                scaler.step(run.optimizer)
                scaler.update()
                run.optimizer.zero_grad()
    assert scaler.get_scale() < 2.0**20
    assert guard.counts["skips"] == 0 < guard.counts["dropped_samples"]


def test_a_harmless_nan_is_kept_beside_a_harmful_one():
    class Both(HarmlessLoss):
        def spoil(self, rows):
            self.x[rows, 1], self.x[::7, 0] = math.nan, 0

    run = Both().train(drop_samples=True)
    assert run.guard.bad_samples == dict.fromkeys(BAD, 2)
    assert run.state() == Both(without=BAD).train().state()


def test_too_many_bad_samples_end_the_run():
    with pytest.raises(TrainingDiverged, match=r"of the samples of 20 steps .* too many to drop"):
        Loop(list(range(0, ROWS, 2))).train(drop_samples=True)


def test_too_many_bad_samples_are_a_lost_run_that_does_not_end_its_script():
    with surefoot.auto(directory=None) as session:
        run = Loop(list(range(0, ROWS, 2))).train(3)
        assert "the run is lost" in str(session)
        assert session.guards[0].counts["dropped_samples"] == 10 * SIZE / 2
    assert all_finite(run.model)


def test_damaged_weights_are_not_blamed_on_the_samples():
    run = Loop().train(1)
    run.model = Loop().model
    run.model[0].weight.data[0, 0] = math.nan
    run.optimizer = torch.optim.AdamW(run.model.parameters())
    with pytest.raises(TrainingDiverged, match="damaged"):
        run.train(drop_samples=True)
    assert run.guard.counts["dropped_samples"] == 0


@pytest.mark.parametrize("is_one_class", [True, False])
def test_a_class_that_the_dropped_rows_share_is_named(is_one_class):
    labels = Loop().y
    rows = (labels == 2).nonzero().flatten()[::4].tolist() if is_one_class else list(range(0, ROWS, 15))
    warnings = [each for each in Loop(rows).train(drop_samples=True).guard.incidents if each.kind == "warning"]
    assert ["That value is 2." in str(warning) for warning in warnings] == [True] * is_one_class


@pytest.mark.parametrize("loop", [Loop, BlankRows])
def test_a_row_that_has_failed_before_needs_no_search(loop, monkeypatch):
    run, steps, replay = loop([40]), [], Replays.run
    monkeypatch.setattr(
        Replays, "run", lambda *args, **kwargs: steps.append(len(run.losses)) or replay(*args, **kwargs)
    )
    assert run.train(3, drop_samples=True).actions() == ["drop"] * 3
    assert set(steps) <= {2, 3}


def test_stop_cannot_drop():
    run = Loop()
    with pytest.raises(ValueError, match="drop_samples=True"):
        Guard(run.model, run.optimizer, drop_samples=True)


class CarriesState(Loop):
    """Each place in the batch is one sequence, which goes on in the next batch."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.GRU(1, 4, batch_first=True)

        def forward(self, x, hidden):
            return self.rnn(x[..., None], hidden)[1]

    build, hidden = Net, None

    def loss(self, x, y):
        hidden = self.model(x, self.hidden)
        self.hidden = hidden.detach()
        return F.cross_entropy(hidden[0], y)


class DetachesLater(CarriesState):
    def loss(self, x, y):
        self.hidden = self.model(x, None if self.hidden is None else self.hidden.data)
        return F.cross_entropy(self.hidden[0], y)


class ResetsItsState(CarriesState):
    def before_update(self):
        self.hidden = self.hidden.detach().nan_to_num(0, 0, 0)


def causes(run):
    return [incident.root_cause.kind for incident in run.guard.incidents if incident.root_cause]


@pytest.mark.parametrize("row", [3, 115])
@pytest.mark.parametrize("loop", [CarriesState, DetachesLater])
def test_a_carried_state_is_named_and_no_row_is_blamed_for_it(loop, row):
    run = loop([row]).train(1, drop_samples=True)
    assert causes(run) == ["bad_data", "carried_state"]
    assert run.actions() == ["drop"] * (12 - row // SIZE)
    assert run.guard.bad_samples == {row: 1}


def test_the_advice_for_a_carried_state_works():
    assert ResetsItsState([115]).train(1, drop_samples=True).actions() == ["drop"]


def test_a_carried_state_is_not_waited_out():
    with surefoot.auto(directory=None, drop_samples=False) as session:
        CarriesState([115]).train(3)
    assert "the run is lost" in str(session)


def test_data_that_a_frozen_model_has_prepared_a_step_ahead_is_no_carried_state():
    class Prefetches(Loop):
        encoder, ahead = nn.Linear(5, 5).requires_grad_(False), None

        def loss(self, x, y):
            features = self.encoder.to(DEVICE)(x)
            (x, y), self.ahead = self.ahead or (features, y), (features, y)
            return super().loss(x, y)

    run = Prefetches([20, 115]).train(1, drop_samples=True)
    assert run.actions() == ["drop"] * 2
    assert "carried_state" not in causes(run)


@pytest.mark.parametrize("loop", [CarriesState, DetachesLater])
def test_a_healthy_run_that_carries_a_state_is_left_alone(loop):
    run = loop([]).train(drop_samples=True)
    assert run.actions() == []
    assert run.losses == loop([]).train().losses
