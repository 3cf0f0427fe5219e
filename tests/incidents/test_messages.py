"""A message has at most one cause and one fix, and names things as the user's code does."""

import math
import re
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from surefoot import Guard, TrainingDiverged, load_incidents
from tests.cases.loading import FAULTS, Case, raises
from tests.devices import DEVICE, built_on
from tests.report.markup import Page

pytestmark = pytest.mark.filterwarnings("ignore")

# These take seconds to import or to compile.
QUICK_FAULTS = [path for path in FAULTS if not path.stem.startswith(("hf_", "compiled_", "time_first_"))]


def incidents_of(model, optimizer, losses, **options):
    with Guard(model, optimizer, **{"on_fault": "skip", "directory": None} | options) as guard:
        for loss in losses:
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
    return guard.incidents


def assert_reads_well(incident):
    for text in (str(incident), Page(incident._repr_html_()).text):
        causes, fixes = len(re.findall(r"Cause( \(confirmed\))?:", text)), text.count("Fix:")
        assert causes == (incident.root_cause is not None), text
        assert causes <= fixes <= 1, text
        assert not (fixes and re.search("cause is (unknown|not known)", text)), text
    assert not re.search(
        r"\btensor_\d|(entry|input|bad:) tensor\b|\(\d+\)$|\b(trouble|calm|harm)\b", str(incident), re.M
    )


@pytest.mark.parametrize("path", QUICK_FAULTS, ids=lambda path: path.stem)
def test_a_fault_has_one_cause_and_one_fix(path):
    case = Case(path)
    with built_on(DEVICE):
        model, optimizer, batch, loss_fn = case.build()
        guard = Guard(model, optimizer, on_fault="skip", directory=None, replays=1)
        with suppress(Exception if raises(path) else TrainingDiverged), guard:
            loss_fn(model, batch).backward()
            optimizer.step()
    assert guard.incidents
    for incident in guard.incidents:
        assert_reads_well(incident)
        assert str(incident).splitlines()[-1].startswith("  Fix: ")


@pytest.mark.parametrize("folder", ["example", "example_2", "example_3"])
def test_stored_incidents_read_as_well(folder):
    for incident in load_incidents(Path(__file__).with_name(folder)):
        assert_reads_well(incident)
        if incident.diagnosis and incident.diagnosis.op == "div":
            assert "The divisor is a sum or a count" in str(incident)


def test_a_nan_row_of_a_frozen_embedding_is_the_cause():
    model = nn.Sequential(nn.Embedding(10, 4).requires_grad_(False), nn.Linear(4, 1))
    model[0].weight[9] = math.nan
    losses = [lambda last=last: model(torch.tensor([[1, 2], [3, last]])).square().mean() for last in (4, 4, 9)]
    (incident,) = incidents_of(model, torch.optim.AdamW(model[1].parameters()), losses)
    assert (incident.root_cause.kind, incident.root_cause.names) == ("bad_weights", ("0.weight",))
    assert incident.message == "Step 2 skipped: the loss is NaN. The model is unchanged."
    assert "(layer 0)" in str(incident)
    assert "Fix: Initialise the row" in str(incident)


@pytest.mark.parametrize(
    ("name", "kind"),
    [("all_labels_ignored", "bad_data"), ("half_sum_overflow", "precision"), ("list_of_records", "unsafe_op")],
)
def test_a_bad_loss_that_spoils_no_update_has_a_cause(name, kind):
    model, optimizer, batch, loss_fn = Case.named(name).build()
    (incident,) = incidents_of(model, optimizer, [lambda: loss_fn(model, batch)])
    assert (incident.action, incident.root_cause.kind) == ("warn", kind)
    assert "the update goes ahead" in incident.message


def by_function(model, features, prices):
    return F.mse_loss(model(features), prices)


def by_operator(model, features, prices):
    return (model(features) - 2 * prices).square().mean()


def by_module(model, features, prices, criterion=nn.L1Loss()):  # noqa: B008
    return criterion(model(features), prices).exp()


def from_a_dict(model, features, prices):
    batch = {"features": features, "prices": prices}
    return F.mse_loss(
        model(batch["features"]),
        batch["prices"].to(torch.float32),
    )


@pytest.mark.parametrize("bad", ["features", "prices"])
@pytest.mark.parametrize("loss_fn", [by_function, by_operator, by_module, from_a_dict])
def test_an_input_is_named_as_in_the_code(loss_fn, bad):
    model, batch = nn.Linear(4, 1), {"features": torch.randn(8, 4), "prices": torch.randn(8, 1)}
    batch[bad][5] = math.nan
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    (incident,) = incidents_of(model, optimizer, [lambda: loss_fn(model, **batch)])
    name = f'batch["{bad}"]' if loss_fn is from_a_dict else bad
    assert f"{name} arrived with" in str(incident)
    assert f"The data is bad: {name} was" in str(incident)


def test_a_saved_step_keeps_the_keys_that_the_manual_gives(tmp_path):
    model, features, prices = nn.Linear(4, 1), torch.randn(8, 4), torch.randn(8, 1)
    prices[5] = math.nan
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    incidents_of(model, optimizer, [lambda: by_function(model, features, prices)], directory=tmp_path)
    (saved,) = load_incidents(tmp_path)
    assert saved.diagnosis.path == "prices"
    assert saved.replay(model, lambda model, inputs: by_function(model, inputs["input"], inputs["tensor"])).samples == [
        5
    ]


def test_a_target_is_not_mistaken_for_the_models_argument_of_the_same_name():
    model, features, input = nn.Linear(4, 1), torch.randn(8, 4), torch.randn(8, 1)
    input[5] = math.nan
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    (incident,) = incidents_of(model, optimizer, [lambda: F.mse_loss(model(features), input)])
    assert incident.root_cause.evidence.startswith("The data is bad: input")


def test_code_without_source_names_the_function_that_was_given_the_input():
    model, prices = nn.Linear(4, 1), torch.full((8, 1), math.nan)
    loss = eval("lambda: F.mse_loss(model(torch.ones(8, 4)), prices)", globals() | locals())
    (incident,) = incidents_of(model, torch.optim.SGD(model.parameters(), 0.1), [loss])
    assert "<argument of mse_loss> arrived with" in str(incident)
