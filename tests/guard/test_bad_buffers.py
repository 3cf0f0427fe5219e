"""A buffer that is not finite costs a finite update only where its step has to be undone."""

import math

import pytest
import torch
from torch import nn

from surefoot import Guard, TrainingDiverged, all_finite

BAD_STEPS = (0, 3, 4, 5, 9)


class Logging(nn.Linear):
    """Keeps a statistic of the rare rows, of which a batch may have none."""

    def __init__(self, write):
        super().__init__(4, 1)
        self.write = write
        self.register_buffer("statistic", torch.zeros(1))
        self.register_buffer("centre", torch.zeros(4))

    def forward(self, x, is_rare):
        self.write(self, x[is_rare].mean().view(1))
        self.centre.lerp_(x.mean(0), 0.1)
        return super().forward(x - self.centre.clone())


WRITES = {
    "copied": lambda model, value: model.statistic.copy_(value),
    "averaged": lambda model, value: model.statistic.lerp_(value, 0.1),
    "assigned": lambda model, value: setattr(model, "statistic", value),
    "infinite": lambda model, value: model.statistic.copy_(value.nan_to_num(math.inf)),
}


def train(model, *, watches=False, accumulate=1, after=lambda step: None, **options):
    optimizer = torch.optim.Adam(model.parameters())
    guard = Guard(model, optimizer, directory=None, **options) if options else None
    batches = list(enumerate(torch.randn(12, 8, 4, generator=torch.manual_seed(0))))
    for step, x in guard.watch(batches) if guard and watches else batches:
        model(x, torch.arange(len(x)) < (step not in BAD_STEPS)).square().mean().backward()
        if (step + 1) % accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
            after(step)
    if guard:
        guard.close()
    return guard


def twins(write):
    return [torch.manual_seed(0) and Logging(write) for _ in range(2)]


@pytest.mark.parametrize("settings", [{}, {"watches": True, "accumulate": 2}, {"accumulate": 3}], ids=str)
@pytest.mark.parametrize("write", WRITES)
def test_a_logged_statistic_is_put_back_and_the_update_is_applied(write, settings):
    (model, twin), are_finite = twins(WRITES[write]), []
    guard = train(
        model, on_fault="skip", drop_samples=True, after=lambda _: are_finite.append(all_finite(model)), **settings
    )
    train(twin, **settings)
    assert (model.weight.tolist(), model.centre.tolist()) == (twin.weight.tolist(), twin.centre.tolist())
    assert all(are_finite)
    (incident,) = guard.incidents
    assert incident.action == "warn"
    assert "the buffer statistic was given a value that is not finite, and has its earlier value back" in str(incident)


def test_a_statistic_that_grows_is_left_as_it_is():
    model, twin = twins(lambda model, value: setattr(model, "statistic", torch.cat([model.statistic, value])))
    guard = train(model, on_fault="skip")
    train(twin)
    assert (model.weight.tolist(), len(model.statistic)) == (twin.weight.tolist(), 13)
    assert [incident.action for incident in guard.incidents] == ["warn"]


def test_a_statistic_that_the_loop_writes_after_the_update_is_no_damage():
    model, twin = twins(lambda *_: None)
    guard = train(model, on_fault="skip", after=lambda step: model.statistic.fill_(math.nan if step % 3 else 1))
    train(twin)
    assert model.weight.tolist() == twin.weight.tolist()
    assert ["the buffer statistic holds" in str(incident) for incident in guard.incidents] == [True]


def test_a_nan_that_was_written_between_steps_and_reaches_the_loss_is_damage():
    model = Logging(lambda *_: None)
    with pytest.raises(TrainingDiverged, match=r"centre already held 4 NaN.*The state is damaged"):
        train(model, on_fault="skip", after=lambda _: model.centre.fill_(math.nan))


def test_only_the_bad_elements_are_put_back_and_not_in_the_loops_own_tensor():
    values = torch.tensor([math.nan, 2.0])
    model = Logging(lambda model, _: setattr(model, "statistic", values))
    model.statistic = torch.ones(2)
    train(model, on_fault="skip")
    assert (model.statistic.tolist(), values.isnan().tolist()) == ([1, 2], [True, False])


def test_stop_stays_strict():
    with pytest.raises(TrainingDiverged, match="the buffer statistic holds 1 NaN"):
        train(Logging(WRITES["copied"]), on_fault="stop")


class Normaliser(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4))
        self.register_buffer("variance", torch.ones(4))

    def forward(self, x):
        self.mean.lerp_(x.mean(0), 0.1)
        self.variance.lerp_(x.var(0), 0.1)
        return x


@pytest.mark.parametrize(
    ("norm", "value"), [(lambda: nn.BatchNorm1d(4, affine=False), math.nan), (Normaliser, 1e30)], ids=["nan", "outlier"]
)
def test_statistics_that_normalise_still_cost_their_step(norm, value):
    model = nn.ModuleList([norm(), nn.Linear(4, 1)])
    optimizer, x = torch.optim.SGD(model.parameters()), torch.randn(8, 4)
    x[2, 0], before = value, [buffer.tolist() for buffer in model.buffers()]
    with Guard(model, optimizer, on_fault="skip", directory=None) as guard:
        model[1](model[0](x).nan_to_num().clamp(-3, 3)).sum().backward()
        optimizer.step()
    assert (guard.counts["skips"], [buffer.tolist() for buffer in model.buffers()]) == (1, before)


def test_a_logged_statistic_costs_no_sample_in_a_run_that_drops_some():
    def run(model, is_guarded):
        optimizer = torch.optim.Adam(model.parameters())
        guard = is_guarded and Guard(model, optimizer, on_fault="skip", drop_samples=True, directory=None)
        for step, x in enumerate(torch.randn(8, 8, 4, generator=torch.manual_seed(0))):
            if step in (1, 4):
                x[7] = math.nan
                x = x if guard else x[:7]
            optimizer.zero_grad()
            model(x, torch.arange(len(x)) < (step not in BAD_STEPS)).square().mean().backward()
            optimizer.step()
        return model.weight.tolist(), guard and (guard.counts["skips"], guard.counts["dropped_samples"])

    model, twin = twins(WRITES["copied"])
    assert run(model, True) == (run(twin, False)[0], (0, 2))


def test_the_line_that_spoils_a_buffer_is_named_where_a_replay_can_leave_no_trace():
    class Codebook(nn.Linear):
        def __init__(self):
            super().__init__(4, 1)
            self.register_buffer("codes", torch.zeros(4))

        def forward(self, x):
            self.codes.copy_(x.sum(0) / x.abs().sum(0))
            return super().forward(x)

    model, x = Codebook(), torch.ones(8, 4).index_fill(1, torch.tensor(2), 0)
    optimizer = torch.optim.SGD(model.parameters())
    with Guard(model, optimizer, on_fault="skip") as guard:
        model(x).mean().backward()
        optimizer.step()
    (warning,) = guard.incidents
    assert (warning.action, warning.diagnosis.op, model.codes.tolist()) == ("warn", "div", [1, 1, 0, 1])
