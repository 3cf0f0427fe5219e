"""On an accelerator a trace predicts what it would read. It must find just what one that reads it all does."""

import math

import pytest
import torch
from torch import nn

from surefoot import Guard, diagnose
from surefoot._diagnosis import tracing
from tests.devices import counted_syncs, every_device

pytestmark = pytest.mark.filterwarnings("ignore")


class Attention(nn.Module):
    """Has a mask of -inf in every layer, which meets the NaN."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(4, 12) for _ in range(8))

    def forward(self, x, floors):
        for layer, floor in zip(self.layers, floors.unbind(1), strict=True):
            query, key, value = layer(x).chunk(3, -1)
            future = torch.ones(5, 5, dtype=torch.bool, device=x.device).triu(1)
            x = x + (query @ key.mT).masked_fill(future, -math.inf).softmax(-1) @ value
            x = x + (x * 0 + floor[:, None, None]).log().clamp(min=-1)
        return x.square().mean()


@pytest.mark.gpu
@pytest.mark.parametrize("bad", [[(2, 0, -1)], [(1, 0, -1), (4, 0, -1)], [(1, 2, -1), (5, 6, -1)], [(3, 5, 0)]])
def test_predicted_reads_give_the_same_diagnosis_with_far_fewer_syncs(bad, monkeypatch):
    torch.manual_seed(0)
    model, batch = Attention().cuda(), {"x": torch.randn(6, 5, 4).cuda(), "floors": torch.ones(6, 8).cuda()}
    for sample, layer, value in bad:
        batch["floors"][sample, layer] = value

    def found():
        with counted_syncs() as syncs:
            return diagnose(model, batch, lambda model, batch: model(**batch)), syncs.total()

    predicted, few = found()
    monkeypatch.setattr(tracing, "_PREDICTED_TRACES", 0)
    read, many = found()
    assert repr(predicted) == repr(read)
    assert predicted.samples == [sample for sample, *_ in bad] or len({layer for _, layer, _ in bad}) > 1
    assert few < min(500, many / 4)


@every_device
def test_a_nan_input_is_shown_at_its_first_use_and_not_where_it_is_moved(device):
    model, x = nn.Linear(4, 1).to(device), torch.ones(6, 4)
    x[2, 0] = math.nan
    optimizer = torch.optim.SGD(model.parameters())
    with Guard(model, optimizer, on_fault="skip", directory=None) as guard:
        for batch in guard.watch([x]):
            moved = batch.to(device)
            model(moved).sum().backward()
            optimizer.step()
    assert guard.incidents[0].diagnosis.source == "model(moved).sum().backward()"
