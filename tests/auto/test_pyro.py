"""Pyro gives each parameter an optimizer, which it builds after that parameter's first backward pass."""

import gc
import inspect
import math
import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import surefoot

pyro = pytest.importorskip("pyro")
dist = pytest.importorskip("pyro.distributions")
pytestmark = pytest.mark.filterwarnings("ignore:Encountered NaN")

STEPS = 12


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Softplus(), nn.Linear(8, 8), nn.Softplus(), nn.Linear(8, outputs))


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = mlp(4, 4), mlp(2, 4)

    def model(self, x):
        pyro.module("decoder", self.decoder)
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.Normal(x.new_zeros(len(x), 2), 1.0).to_event(1))
            pyro.sample("x", dist.Normal(self.decoder(z), 1.0).to_event(1), obs=x)

    def guide(self, x):
        pyro.module("encoder", self.encoder)
        with pyro.plate("rows", len(x)):
            loc, log_scale = self.encoder(x).chunk(2, -1)
            pyro.sample("z", dist.Normal(loc, log_scale.exp()).to_event(1))


class Regression:
    """It has twelve parameters and no module."""

    def model(self, x):
        weights = [pyro.sample(f"w{index}", dist.Normal(0.0, 1.0)) for index in range(6)]
        mean = sum(weight * x[:, index % 3] for index, weight in enumerate(weights))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=x[:, 3])

    def guide(self, x):
        for index in range(6):
            scale = pyro.param(f"scale{index}", torch.tensor(0.1), constraint=dist.constraints.positive)
            pyro.sample(f"w{index}", dist.Normal(pyro.param(f"loc{index}", torch.tensor(0.0)), scale))


class AutoRegression(Regression):
    def __init__(self):
        self.guide = pyro.infer.autoguide.AutoNormal(self.model)


def adam():
    return pyro.optim.Adam({"lr": 0.01})


def clipped_adam():
    return pyro.optim.ClippedAdam({"lr": 0.01, "lrd": 0.99})


def scheduled():
    settings = {"optimizer": torch.optim.SGD, "optim_args": {"lr": 1e-3}, "gamma": 0.9}
    return pyro.optim.ExponentialLR(settings, clip_args={"clip_norm": 1.0})


PAIRS = [(VAE, adam), (VAE, clipped_adam), (Regression, clipped_adam)]


def fit(kind, make_optimizer, bad=None, epochs=1):
    """Return the weights after each step."""
    pyro.clear_param_store()
    torch.manual_seed(0)
    rows, program, optimizer, weights = torch.randn(8 * STEPS, 4), kind(), make_optimizer(), []
    if bad is not None:
        rows[bad, 0] = math.nan
    svi = pyro.infer.SVI(program.model, program.guide, optimizer, pyro.infer.Trace_ELBO())
    for _ in range(epochs):
        for x in DataLoader(rows, 8):
            svi.step(x)
            if make_optimizer is scheduled:
                optimizer.step()
            weights.append(torch.cat([p.detach().flatten() for _, p in pyro.get_param_store().named_parameters()]))
    return torch.stack(weights)


@pytest.fixture(autouse=True)
def _empty_store():
    yield
    pyro.clear_param_store()


@pytest.mark.parametrize(("kind", "optimizer"), [*PAIRS, (Regression, scheduled), (AutoRegression, adam)])
def test_a_healthy_run_is_one_run_and_ends_on_the_same_weights(auto, caplog, kind, optimizer):
    expected = fit(kind, optimizer)
    session = auto()
    assert torch.equal(fit(kind, optimizer), expected)
    assert str(session).splitlines()[0].endswith(f"for {STEPS} steps: nothing was reported.")
    assert not caplog.records


@pytest.mark.parametrize("row", [5, 77])
@pytest.mark.parametrize(("kind", "optimizer"), PAIRS)
def test_a_bad_row_is_one_incident_with_its_line_and_its_row(auto, kind, optimizer, row):
    session = auto()
    weights, step = fit(kind, optimizer, bad=row), row // 8
    (incident,) = surefoot.load_incidents("incidents")
    assert (incident.step, incident.action, incident.diagnosis.dataset_indices) == (step, "skip", [row])
    assert incident.diagnosis.filename == __file__
    lines, first = inspect.getsourcelines(kind)
    assert first < incident.diagnosis.lineno < first + len(lines)
    assert weights.isfinite().all()
    assert not step or torch.equal(weights[step], weights[step - 1])
    assert not torch.equal(weights[step], weights[step + 1])
    assert f"for {STEPS} steps: 1 skipped" in str(session)


@pytest.mark.parametrize("kind", [VAE, AutoRegression])
def test_a_row_that_comes_again_is_counted_again(auto, kind):
    session = auto()
    assert fit(kind, adam, bad=77, epochs=2).isfinite().all()
    assert "row 77, 2 times" in str(session)
    assert f"for {2 * STEPS} steps: " in str(session)


def test_the_trials_of_a_sweep_are_separate_runs_and_are_freed(auto):
    session, references = auto(), []

    def trial():
        references.append(weakref.ref(vae := VAE()))
        return vae

    for _ in range(3):
        fit(trial, adam)
        gc.collect()
    pyro.clear_param_store()
    gc.collect()
    assert f"guarded VAE (Adam) for {3 * STEPS} steps in 3 runs: nothing was reported." in str(session)
    assert [each() for each in references] == [None] * 3
