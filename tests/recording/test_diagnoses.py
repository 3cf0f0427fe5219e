"""A recorded step is explained in the user's terms: their line, and the samples of their minibatch."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from surefoot._diagnosis.diagnose import diagnose_recorded
from surefoot._recording import recorder
from tests.cases.loading import Case
from tests.recording.loops import diagnose, listening, record

ROWS = [40, 3, 17, 25, 9, 60, 33, 51]
MINIBATCHES = {
    "index": lambda data: data[torch.tensor(ROWS)],
    "list": lambda data: data[ROWS].to("cpu", torch.float32),
    "slice": lambda data: data[15:23],
    "stack": lambda data: torch.stack([data[row] for row in torch.tensor(ROWS)]),
    "numpy": lambda data: torch.stack([torch.from_numpy(data.numpy()[row]) for row in ROWS]).float(),
    "computed": lambda data: (data * 2)[15:23],
    "split": lambda data: data[7:].split(8)[1],
}


@pytest.mark.parametrize("take", MINIBATCHES.values(), ids=MINIBATCHES)
def test_samples_are_those_of_the_minibatch(take):
    model, data = nn.Linear(4, 1), torch.randn(64, 4)
    data[17], data[0] = 1, math.nan

    def step():
        x = take(data)
        return model(x / x.std(1, keepdim=True)).mean()

    found = diagnose(model, record(step)[1])
    assert (found.op, found.samples, found.filename) == ("div", [2], __file__)
    assert found.source.startswith("return model(x / x.std")
    assert found.function.endswith("step")


def test_statistics_of_the_data_set_do_not_make_it_the_batch():
    model, data, x = nn.Linear(4, 1), torch.randn(64, 4), torch.randn(8, 4)
    x[5, 0] = math.nan
    assert diagnose(model, record(lambda: model(x - data.mean(0)).mean())[1]).samples == [5]


@pytest.mark.parametrize("is_handed", [False, True])
def test_a_nan_that_the_loop_writes_into_its_batch_is_the_batchs(is_handed):
    model, batch = nn.Linear(4, 1), {"x": torch.randn(8, 4)}

    def step():
        x = batch["x"].clone()
        x[3, 1] = math.nan
        return model(x).mean()

    found = diagnose(model, record(step, batch if is_handed else None)[1])
    assert (found.phase, found.path, found.samples) == ("input", "x" if is_handed else "input", [3])


def test_fields_that_one_line_moves_are_not_a_list_of_samples():
    model, batch = nn.Linear(4, 1), {"x": torch.randn(8, 4), "y": torch.randn(8, 1), "weight": torch.ones(8, 1)}
    batch["weight"][4] = math.nan

    def step():
        x, y, weight = (field.clone() for field in batch.values())
        return ((model(x) - y) * weight).mean()

    assert diagnose(model, record(step)[1]).samples == [4]


def test_a_numpy_batch_keeps_its_structure():
    model, batch = nn.Linear(4, 4), {"y": np.ones((8, 4), np.float32), "x": np.zeros((8, 4), np.float32)}
    batch["x"][6] = math.nan
    recording = record(lambda: (model(torch.from_numpy(batch["x"])) - torch.tensor(batch["y"])).mean(), batch)[1]
    found = diagnose(model, recording)
    assert (found.path, found.samples, type(recording.inputs["x"])) == ("x", [6], np.ndarray)


def test_a_batch_of_indices_gives_way_to_the_rows():
    model, data, rows = nn.Linear(4, 1), torch.randn(64, 4), torch.tensor(ROWS)
    data[17] = math.nan
    found = diagnose(model, record(lambda: model(data[rows]).mean(), rows)[1])
    assert (found.phase, found.samples) == ("input", [2])


def test_state_that_an_earlier_step_spoiled_is_not_blamed_on_this_batch():
    model, x = nn.GRUCell(3, 4), torch.randn(8, 3)
    x[2] = math.nan
    with listening():
        hidden = model(x).detach()
        recorder.restart()
        recording = recorder.capture(model(torch.randn(8, 3), hidden).sum())
    found = diagnose_recorded(model, recording)
    assert (found.path, found.samples) == ("hx", [2])
    assert found.hint.startswith("hidden, which is carried over from an earlier step")


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 1)
        self.register_buffer("scale", torch.ones(4))

    def training_step(self, x):
        return self.linear(x.log() * self.scale).mean()


def test_a_method_called_directly_names_its_module_and_buffers():
    model, x = nn.ModuleDict({"net": Scaled()}), torch.rand(8, 4)
    x[1] = -1
    found = diagnose(model, record(lambda: model.net.training_step(x))[1])
    assert (found.op, found.module, found.samples) == ("log", "net", [1])
    model.net.scale[0] = math.nan
    assert diagnose(model, record(lambda: model.net.training_step(x.abs()))[1]).tensor == "net.scale"


@pytest.mark.parametrize(
    "name",
    [
        "assertion_rejects_nan",
        "detection_lists_empty_box",
        "diffusion_noise_and_step_zero",
        "duplicate_pair_distance",
        "spectrograms_in_a_list",
        "through_a_python_number",
        "two_views_in_a_list",
        "written_through_a_view",
    ],
)
@pytest.mark.parametrize("is_handed", [False, True])
def test_cases_are_explained_from_their_recordings(name, is_handed):
    case = Case.named(name)
    model, optimizer, batch, loss_fn = case.build()
    with listening():
        recorder.restart(batch if is_handed else None)
        try:
            recording = recorder.capture(loss_fn(model, batch))
        except AssertionError:
            recording = recorder.capture(None)
    found = diagnose(model, recording, optimizer)
    assert (found.filename, found.lineno, found.samples) == (str(case.path), case.culprit, case.expected["samples"])
