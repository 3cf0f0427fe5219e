"""Large frozen weights are saved only if the run has changed them."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from surefoot import IncidentError
from surefoot._incidents import IncidentStore
from tests.incidents.builders import incident, scene, size_of

BATCH = torch.ones(4, 300).index_fill(0, torch.tensor(2), 0)


def build(seed=0, width=300):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(300, width).requires_grad_(False), nn.Linear(width, 1))


def loss_fn(model, batch):
    return model(batch / batch.sum(1, keepdim=True)).mean()


def saved(model, train=lambda: None):
    store, fault = IncidentStore("incidents"), incident()
    store.note_frozen(model)
    train()
    store.save(fault, scene(BATCH, model))
    return fault, set(load_file(fault.directory / "weights.safetensors"))


def test_they_are_left_out_and_the_replay_checks_the_models_own():
    fault, names = saved(build())
    assert names == {"1.weight", "1.bias"}
    assert size_of(fault.directory) < 4 * 300 * 300 / 10
    assert fault.replay(build(), loss_fn).samples == [2]
    with pytest.raises(IncidentError, match=r"2 of this model's have other values, such as 0\.weight"):
        fault.replay(build(seed=1), loss_fn)


def test_one_that_was_written_through_data_is_saved():
    model = build()
    fault, names = saved(model, lambda: model[0].bias.data.add_(1))
    assert names == {"0.bias", "1.weight", "1.bias"}
    assert fault.replay(build(), loss_fn).samples == [2]


def test_small_ones_are_saved_so_that_any_model_can_replay():
    fault, names = saved(build(width=3))
    assert "0.weight" in names
    assert fault.replay(build(seed=1, width=3), loss_fn).samples == [2]


@pytest.mark.parametrize("name", ["setup", "weights"])
def test_a_file_that_was_replaced_by_another_is_named(name):
    fault, _ = saved(build())
    (fault.directory / f"{name}.safetensors").write_bytes((fault.directory / "batch.safetensors").read_bytes())
    with pytest.raises(IncidentError, match=rf"{name}\.safetensors: it does not hold"):
        fault.replay(build(), loss_fn)
