import math

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from surefoot._state.buffers import SavedBuffers, restore_buffers
from tests.tensors.test_scan import Opaque


def causal(size):
    return torch.full((size, size), -math.inf).triu(1)


class Holder(nn.Module):
    def __init__(self, buffer, persistent=True):
        super().__init__()
        self.length = 2
        self.register_buffer("buffer", buffer, persistent=persistent)


def saved_from(model, steps=1):
    saved = SavedBuffers(model)
    for _ in range(steps):
        saved.save()
        assert math.isfinite(saved.suspicion())
    return saved


@pytest.mark.parametrize("wrap", [torch.jit.script, lambda module: torch.jit.trace(module, torch.randn(3, 2))])
def test_a_scripted_modules_statistics_come_back(wrap):
    model = nn.Sequential(wrap(nn.Sequential(nn.BatchNorm1d(2))))
    before = [buffer.tolist() for buffer in model.buffers()]
    saved = saved_from(model)
    model(torch.full((3, 2), math.nan))
    assert [name for name, _ in saved.newly_nonfinite()] == ["0.0.running_mean", "0.0.running_var"]
    saved.restore()
    assert [buffer.tolist() for buffer in model.buffers()] == before


def test_a_subclass_comes_back_and_a_meta_buffer_is_left_alone():
    model = nn.Sequential(Holder(Opaque(2.0)), Holder(torch.empty(3, device="meta")))
    saved = saved_from(model, steps=4)
    model[0].buffer.scale.fill_(math.nan)
    model[1].buffer = torch.ones(3)
    assert not math.isfinite(saved.suspicion())
    saved.restore()
    assert (model[0].buffer.scale.item(), model[1].buffer.tolist()) == (2, [1, 1, 1])


@pytest.mark.parametrize("first", [None, torch.empty(0, 0), torch.zeros(1, 1), torch.zeros(4, 4)], ids=repr)
def test_a_mask_that_is_built_on_first_use_is_no_fault(first):
    model = Holder(first)
    saved = saved_from(model)
    model.buffer = causal(4)
    assert saved.newly_nonfinite() == saved.damaged() == []
    saved.save()
    assert math.isfinite(saved.suspicion())


@pytest.mark.parametrize("bad", [torch.tensor([0, math.inf]), torch.tensor([1, -math.inf]), causal(3) * 0], ids=repr)
def test_other_new_infinities_and_any_new_nan_are_faults(bad):
    model = Holder(torch.ones(2), persistent=False)
    saved = saved_from(model)
    model.buffer, model.length = bad, 3
    assert [name for name, _ in saved.newly_nonfinite()] == ["buffer"]
    saved.restore()
    assert model.buffer.tolist() == [1, 1]


@pytest.mark.parametrize("mask", [causal(64), torch.ones(64, 64).tril(), torch.ones(64, 64).tril().bool()])
def test_a_constant_mask_is_neither_copied_nor_read_until_it_is_written(mask):
    class Operations(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    seen, model = [], Holder(mask.clone())
    saved = saved_from(model, steps=3)
    with Operations():
        saved.save()
        saved.suspicion()
    assert seen == []
    model.buffer.fill_(1)
    saved.restore()
    assert torch.equal(model.buffer, mask)


def test_a_large_buffer_that_is_written_through_data_comes_back():
    model = Holder(torch.randn(64, 64))
    saved = saved_from(model, steps=5)
    model.buffer.data.fill_(1)
    saved.save()
    model.buffer.data.fill_(math.nan)
    assert not math.isfinite(saved.suspicion())
    saved.restore()
    assert model.buffer.eq(1).all()


@pytest.mark.parametrize(
    ("persistent", "remembered_in", "stays"),
    [(False, None, True), (True, "0", True), (True, "", True), (True, None, False)],
)
def test_a_grown_buffer_stays_if_the_model_may_remember_its_length(persistent, remembered_in, stays):
    model = nn.Sequential(Holder(torch.ones(2), persistent))
    saved = saved_from(model)
    model[0].buffer = torch.ones(5)
    if remembered_in is not None:
        model.get_submodule(remembered_in).length = 5
    saved.restore()
    assert len(model[0].buffer) == (5 if stays else 2)


def test_a_rollback_shrinks_only_a_buffer_that_holds_nan():
    model = nn.Sequential(Holder(torch.ones(5)), Holder(torch.full((5,), math.nan)), Holder(torch.ones(2)))
    restore_buffers(model, {f"{index}.buffer": torch.zeros(2) for index in range(3)})
    assert [buffer.tolist() for buffer in model.buffers()] == [[1] * 5, [0, 0], [0, 0]]
