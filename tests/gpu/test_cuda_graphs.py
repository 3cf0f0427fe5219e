"""A captured step runs no Python. The guard checks what it can still see, and leaves the rest alone."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn

import surefoot
from surefoot import Guard, all_finite
from tests.devices import every_device

QUIET = {"on_fault": "skip", "directory": None}


class Graphed:
    """The recipes of PyTorch's notes: warm up on a side stream, capture once, and copy each batch into place."""

    def __init__(self, *, whole_step):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)).cuda()
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.02, capturable=True)
        self.x, self.graph, self.whole_step = torch.randn(64, 8).cuda(), torch.cuda.CUDAGraph(), whole_step

    def passes(self):
        loss = (self.model(self.x) - self.x.sum(1, keepdim=True)).square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 5.0)
        return loss.detach()

    def capture(self):
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):
                self.optimizer.zero_grad()
                self.passes()
                self.optimizer.step()
        torch.cuda.current_stream().wait_stream(side)
        self.optimizer.zero_grad()
        with torch.cuda.graph(self.graph):
            self.loss = self.passes()
            if self.whole_step:
                self.optimizer.step()
        return self

    def train(self, steps, bad_steps=(), watch=iter):
        for step in watch(range(steps)):
            self.x.copy_(torch.randn(64, 8) * (torch.nan if step in bad_steps else 1))
            self.graph.replay()
            if not self.whole_step:
                self.optimizer.step()
        return [tensor.tolist() for tensor in self.model.state_dict().values()]


@pytest.mark.gpu
@pytest.mark.parametrize("entry", ["one line", "watch", "auto"])
def test_a_captured_update_is_reported_at_once_and_left_alone(entry, caplog):
    expected = Graphed(whole_step=True).capture().train(10)
    with surefoot.auto(directory=None) if entry == "auto" else nullcontext() as session:
        run = Graphed(whole_step=True)
        guard = None if session else Guard(run.model, run.optimizer, **QUIET)
        run.capture()
        assert "From step 3 on, the run is not guarded: optimizer.step() is captured in a CUDA graph" in caplog.text
        assert run.train(10, watch=guard.watch if entry == "watch" else iter) == expected
    assert len(guard.incidents) == 1 if guard else "not guarded" in str(session.summary)


@pytest.mark.gpu
def test_so_is_one_that_was_captured_before_there_was_a_guard(caplog):
    expected, run = Graphed(whole_step=True).capture().train(10), Graphed(whole_step=True).capture()
    guard = Guard(run.model, run.optimizer, **QUIET)
    run.train(1, watch=guard.watch)
    assert "From step 0 on, the run is not guarded" in caplog.text
    assert run.train(9, watch=guard.watch) == expected


@pytest.mark.gpu
def test_a_graph_that_only_clamps_the_weights_is_no_update():
    run, clamp = Graphed(whole_step=False).capture(), torch.cuda.CUDAGraph()
    with torch.no_grad(), torch.cuda.graph(clamp):
        for parameter in run.model.parameters():
            parameter.clamp_(-0.01, 0.01)
    run.model[2].weight.data.fill_(1.0)
    with Guard(run.model, run.optimizer, **QUIET) as guard:
        clamp.replay()
        run.train(3, bad_steps=[1])
    assert [incident.action for incident in guard.incidents] == ["skip"]


@pytest.mark.gpu
def test_a_skip_puts_back_the_statistics_that_a_graph_has_written():
    run = Graphed(whole_step=False).capture()
    with Guard(run.model, run.optimizer, **QUIET):
        assert run.train(2) == run.train(1, bad_steps=[0])


@pytest.mark.gpu
def test_a_graphs_gradients_stay_in_place_beside_an_eager_backward_pass():
    run = Graphed(whole_step=False).capture()
    with Guard(run.model, run.optimizer, **QUIET) as guard:
        for step in range(100):
            run.x.copy_(torch.randn(64, 8) * (torch.nan if step == 0 else 1))
            run.graph.replay()
            (1e-4 * run.model[0].weight.square().sum()).backward()
            run.optimizer.step()
    assert [incident.action for incident in guard.incidents if incident.kind != "spike"] == ["skip"]
    assert run.loss < 0.6


@pytest.mark.gpu
def test_captured_passes_are_the_same_with_a_guard():
    expected, run = Graphed(whole_step=False).capture().train(10), Graphed(whole_step=False)
    with Guard(run.model, run.optimizer, **QUIET) as guard:
        assert run.capture().train(10) == expected
    assert not guard.incidents


@pytest.mark.gpu
@pytest.mark.parametrize("entry", ["one line", "watch", "after the capture"])
def test_learning_goes_on_after_a_skip(entry):
    run = Graphed(whole_step=False)
    if entry == "after the capture":
        run.capture()
    with Guard(run.model, run.optimizer, **QUIET) as guard:
        if entry != "after the capture":
            run.capture()
        addresses = [parameter.grad.data_ptr() for parameter in run.model.parameters()]
        run.train(100, bad_steps=[0, 5], watch=guard.watch if entry == "watch" else iter)
    assert guard.counts["skips"] == 2
    assert [parameter.grad.data_ptr() for parameter in run.model.parameters()] == addresses
    assert all_finite(run.model)
    assert run.loss < 0.6  # it starts at 8, and BatchNorm's noise keeps it above 0


@pytest.mark.gpu
def test_learning_goes_on_after_a_rollback():
    run = Graphed(whole_step=False).capture()
    with Guard(run.model, run.optimizer, on_fault="rollback", directory=None, rewarm_steps=0) as guard:
        run.train(5)
        run.model[0].weight.data.fill_(torch.nan)
        run.train(150)
    assert guard.counts["rollbacks"] == 1
    assert run.loss < 0.6


@pytest.mark.gpu
def test_no_replay_launches_a_graphed_module_whose_gradients_are_about_to_be_applied():
    def train(guarded):
        torch.manual_seed(0)
        model = nn.Linear(8, 1).cuda()
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
        with Guard(model, optimizer, **QUIET) if guarded else nullcontext() as guard:
            torch.cuda.make_graphed_callables(model, (torch.randn(16, 8).cuda(),))
            for step in range(40):
                x, y = torch.randn(16, 8), torch.zeros(16, 1)
                y[2] = 1e4 * (step == 39)
                optimizer.zero_grad()
                (model(x.cuda()) - y.cuda()).square().mean().backward()
                optimizer.step()
        return model.weight.tolist(), guard and [incident.kind for incident in guard.incidents]

    assert train(guarded=True) == (train(guarded=False)[0], ["spike"])


@every_device
def test_gradients_that_are_views_of_a_flat_buffer_stay_so(device):
    model, flat = nn.Linear(3, 1, bias=False).to(device), torch.zeros(3, device=device)
    model.weight.grad = flat.view(1, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with Guard(model, optimizer, **QUIET) as guard:
        for value in (1.0, torch.nan, 2.0):
            flat.zero_()
            model(torch.full((1, 3), value, device=device)).sum().backward()
            optimizer.step()
    assert (guard.counts["skips"], flat.tolist()) == (1, [2, 2, 2])
