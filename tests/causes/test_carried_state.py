"""A NaN that a loop carries from step to step is named as that. A long stretch of bad data is still waited out."""

import math
import warnings
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import surefoot

pytestmark = pytest.mark.usefixtures("auto")

LENGTH = 2


class Passed(nn.Module):
    """An LSTM whose state the loop passes on."""

    def __init__(self, resets=False):
        super().__init__()
        self.rnn, self.head, self.resets = nn.LSTM(1, 4, batch_first=True), nn.Linear(4, 1), resets

    def forward(self, x, state):
        y, state = self.rnn(x, state)
        return self.head(y), state

    def keep(self, state):
        return [each.detach().nan_to_num(0, 0, 0) if self.resets else each.detach() for each in state]


class Kept(Passed):
    hidden = None

    def forward(self, x, _):
        y, state = self.rnn(x, self.hidden)
        self.hidden = self.keep(state)
        return self.head(y), ()


class ResetByLoop(Kept):
    def start_step(self):
        self.hidden = None


class ResetWithGraph(ResetByLoop):
    """As in torch's tutorial on LSTMs, the state is never detached."""

    def keep(self, state):
        return state


class Overwritten(Passed):
    def __init__(self):
        super().__init__()
        self.hidden = torch.zeros(1, 4, 4), torch.zeros(1, 4, 4)

    def forward(self, x, _):
        y, state = self.rnn(x, [each.clone() for each in self.hidden])
        for old, new in zip(self.hidden, state, strict=True):
            old.copy_(new.detach())
        return self.head(y), ()


class Mems(nn.Module):
    """As in Transformer-XL, it attends to the last segment too."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(1, 4), nn.Linear(4, 1)

    def forward(self, x, mems):
        h = self.embed(x)
        context = torch.cat([*(mems or ()), h], 1)
        h = h + (h @ context.mT).softmax(-1) @ context
        return self.head(h), [h.detach()]

    def keep(self, mems):
        return mems


class Copied(Passed):
    def keep(self, state):
        return [each.detach().clone() for each in state]


class DetachedAgain(Mems):
    def keep(self, mems):
        return [each.detach() for each in mems]


class Masked(Passed):
    """As in PPO, the state of an episode that has ended is multiplied by zero, which leaves a NaN as it is."""

    def keep(self, state):
        state = [each.detach() for each in state]
        return [torch.tensor([1.0, 1, 0, 1]).view(4, 1) * each for each in state]


def train(build, bad_steps, steps, *, guarded=True, drop_samples=False, keeps="before backward"):
    torch.manual_seed(0)
    series = torch.sin(0.3 * torch.arange(4 * steps * LENGTH)).view(4, steps, LENGTH, 1)
    inputs = series.clone()
    inputs[1, list(bad_steps)] = math.nan
    with surefoot.auto(directory=None, drop_samples=drop_samples) if guarded else nullcontext() as session:
        model, state = build(), None
        optimizer = torch.optim.Adam(model.parameters(), 3e-3)
        for step in range(steps):
            if isinstance(model, ResetByLoop):
                model.start_step()
            y, state = model(inputs[:, step], state)
            state = model.keep(state) if keeps == "before backward" else state
            optimizer.zero_grad()
            F.mse_loss(y, series[:, step]).backward()
            state = model.keep(state) if keeps == "before the update" else state
            optimizer.step()
            state = model.keep(state) if keeps == "after the update" else state
        return model, str(session), session.guards[0].incidents if guarded else []


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (Passed, "state"),
        (Kept, "hidden[0]"),
        (Overwritten, "hidden[0]"),
        (Mems, "state[0]"),
        (Copied, "state"),
        (DetachedAgain, "state[0]"),
    ],
)
def test_the_bad_row_is_named_and_then_the_state_which_is_not_waited_out(build, name):
    model, summary, (first, *later) = train(build, [5], 20)
    assert (first.root_cause.kind, first.diagnosis.samples) == ("bad_data", [1])
    assert {(each.root_cause.kind, each.root_cause.confirmed) for each in later} == {("carried_state", True)}
    assert f"{name}, which is carried over" in str(later[0])
    assert "the run is lost" in summary
    if build is Overwritten:  # the reset was tried in a replay only
        assert model.hidden[0].isnan().any()


@pytest.mark.parametrize("build", [Passed, Kept, ResetByLoop, ResetWithGraph])
def test_a_long_stretch_of_bad_data_is_waited_out_once_the_state_is_reset(build):
    _, summary, incidents = train(lambda: build(resets=not issubclass(build, ResetByLoop)), range(5, 21), 24)
    assert [each.step for each in incidents] == list(range(5, 21))
    assert {each.root_cause.kind for each in incidents if each.root_cause} == {"bad_data"}
    assert all(each.diagnosis.cause == "batch" for each in incidents if each.root_cause)
    assert "waits for good data" in incidents[-1].message
    assert "lost" not in summary


def test_a_healthy_run_that_keeps_a_state_ends_as_without_a_guard():
    (model, _, incidents), (bare, _, _) = train(Kept, [], 8), train(Kept, [], 8, guarded=False)
    assert not incidents
    assert all(map(torch.equal, model.parameters(), bare.parameters()))


def test_a_constant_attribute_that_holds_nan_is_no_carried_state():
    class Scales(Passed):
        def __init__(self):
            super().__init__()
            self.scale = torch.tensor([math.nan])

        def forward(self, x, _):
            return self.head(self.rnn(x * self.scale)[0]), ()

    first = train(Scales, [], 1)[2][0]
    assert (first.root_cause, first.diagnosis.tensor) == (None, "scale")
    assert "Fix: Check how it is computed" in str(first)


@pytest.mark.parametrize("keeps", ["before backward", "before the update", "after the update"])
@pytest.mark.parametrize("build", [Passed, Masked])
def test_a_state_is_followed_wherever_the_loop_detaches_and_masks_it(build, keeps):
    _, summary, (first, *later) = train(build, [8], 21, keeps=keeps)
    assert first.root_cause.kind == "bad_data"
    assert {each.root_cause.kind for each in later} == {"carried_state"}
    assert "the run is lost" in summary


@pytest.mark.parametrize("keeps", ["before backward", "before the update"])
def test_following_a_state_neither_changes_a_healthy_run_nor_blames_it_for_bad_data(keeps):
    (model, _, incidents), (bare, _, _) = (train(Masked, [], 8, keeps=keeps, guarded=each) for each in (True, False))
    assert not incidents
    assert all(map(torch.equal, model.parameters(), bare.parameters()))
    _, summary, incidents = train(lambda: Passed(resets=True), range(8, 22), 24, keeps=keeps)
    assert {each.root_cause.kind for each in incidents if each.root_cause} == {"bad_data"}
    assert "lost" not in summary


def test_a_replay_on_fewer_samples_than_the_state_has_gives_the_user_no_warning():
    class Cell(Passed):
        hidden = 0

        def forward(self, x, _):
            y = self.head(self.rnn(x)[0]) + self.hidden
            self.hidden = y.detach()
            return y, ()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        filters = list(warnings.filters)
        assert train(Cell, [5], 7, drop_samples=True)[2]
        assert warnings.filters == filters
    assert [str(each.message) for each in caught] == []
