import copy
import cProfile
import io
import itertools
import random
import sys

import numpy as np
import pytest
import torch
from torch import nn

from surefoot import check_gradients
from tests.gradients.correct import Net, classify, labelled, mlp
from tests.gradients.planted import tampering


class Sample:
    """A batch that is no container."""

    def __init__(self):
        self.x, self.y = labelled(8, 6)
        self.shift = torch.zeros(8, 6, requires_grad=True)


def meddle(module, x):
    module.calls += 1
    module.seen.append(x.shape)
    module.cache = torch.ones(16) if module.cache is None else module.cache
    return x * module.cache + random.random() + np.random.rand()


def loss_fn(model, batch):
    return classify(model, (batch.x.mul_(2) + batch.shift, batch.y))


def busy_problem():
    meddler = Net(meddle, calls=0, seen=[], cache=None)
    model = mlp(nn.BatchNorm1d(16), nn.Dropout(), meddler, tampering(torch.neg))
    model[0].weight.grad = torch.ones(16, 6)
    return model, Sample()


def snapshot(model, batch):
    tensors = [*model.parameters(), *model.buffers(), *vars(batch).values()]
    tensors += [t.grad for t in tensors if t.grad is not None]
    return (
        [(id(t), t.data_ptr(), t._version, t.dtype, t.requires_grad, t.tolist()) for t in tensors],
        [{name: (id(value), repr(value)) for name, value in vars(m).items()} for m in model.modules()],
        (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()),
        (np.random.get_state()[2], torch.get_default_dtype(), torch.is_grad_enabled(), sys.getprofile()),
        torch.ones(1).float().dtype,
    )


def test_a_check_changes_nothing():
    model, batch = busy_problem()
    before = snapshot(model, batch)
    report = check_gradients(model, batch, loss_fn)
    assert "batch.shift" in {failure.name for failure in report.failures}
    assert snapshot(model, batch) == before


@pytest.mark.parametrize(
    ("error", "call"),
    [*itertools.product([KeyboardInterrupt], [0, 1, 5]), (OSError, 0), (OSError, 5), (RuntimeError, 40)],
)
def test_an_exception_comes_through_and_changes_nothing(error, call):
    model, batch = busy_problem()
    before, calls = snapshot(model, batch), itertools.count()

    def interrupted(model, batch):
        loss = loss_fn(model, batch)
        if next(calls) >= call:
            raise error
        return loss

    with pytest.raises(error):
        check_gradients(model, batch, interrupted)
    assert snapshot(model, batch) == before


def test_ctrl_c_during_the_search_for_the_culprit_changes_nothing():
    model, batch = busy_problem()

    def interrupt(*_):
        if sys.getprofile() is not None:
            raise KeyboardInterrupt

    model[2].register_forward_hook(interrupt)
    before = snapshot(model, batch)
    with pytest.raises(KeyboardInterrupt):
        check_gradients(model, batch, loss_fn, only="0.weight")
    assert snapshot(model, batch) == before


def test_a_graph_built_before_the_check_can_be_differentiated_after_it():
    model, batch = mlp(nn.Tanh()), labelled(8, 6)
    twin = copy.deepcopy(model)
    loss = classify(model, batch)
    assert check_gradients(model, batch, classify)
    loss.backward()
    classify(twin, batch).backward()
    assert torch.equal(model[0].weight.grad, twin[0].weight.grad)


def test_tensors_held_by_the_loss_get_no_gradient_and_no_update():
    model, outside, updates = mlp(), nn.Parameter(torch.ones(())), io.StringIO()
    held = model[0].weight
    for parameter in (held, outside):
        parameter.register_post_accumulate_grad_hook(lambda _: print(file=updates))
    same = tampering(lambda grad: grad)
    assert check_gradients(model, labelled(8, 6), lambda m, b: classify(m, b) * outside + same(held).sum())
    assert (held.grad, outside.grad, updates.tell()) == (None, None, 0)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_it_works_in_any_ambient_mode(mode):
    right, wrong = mlp(nn.Tanh()), mlp(tampering(torch.neg))
    with mode():
        batch = labelled(8, 6)
        assert [check_gradients(model, batch, classify).verdict for model in (right, wrong)] == [
            "ok",
            "failed",
        ]


def test_it_works_under_a_profiler():
    model, batch = busy_problem()
    with cProfile.Profile():
        profiler = sys.getprofile()
        assert check_gradients(model, batch, loss_fn, only="0.weight").culprits
        assert sys.getprofile() is profiler


def test_distributed_data_parallel_still_reduces_gradients_afterwards():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        model, batch, reduced = nn.parallel.DistributedDataParallel(mlp()), labelled(8, 6), []

        def reduce(state, bucket):
            reduced.append(bucket.index())
            future = torch.futures.Future()
            future.set_result(bucket.buffer())
            return future

        model.register_comm_hook(None, reduce)
        assert check_gradients(model, batch, classify)
        assert reduced == []
        classify(model, batch).backward()
        assert reduced == [0]
    finally:
        torch.distributed.destroy_process_group()
