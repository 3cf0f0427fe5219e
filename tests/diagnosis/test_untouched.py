import copy
import io
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter

from surefoot import diagnose
from tests.diagnosis.steps import batch_with_blanks, small_model, standardised_loss


class Restless(nn.Module):
    """Changes itself in every way that a forward pass can."""

    def __init__(self):
        super().__init__()
        self.body, self.embed = small_model(), nn.Embedding(3, 3, max_norm=0.1)
        self.register_buffer("average", torch.zeros(3))
        self.calls, self.history, self.generator = 0, [], torch.Generator()

    def forward(self, x):
        out = self.body(x) + self.embed(torch.arange(3)).sum(0) + torch.rand(3, generator=self.generator)
        self.average = self.average + out.detach().mean(0)
        self.body[0].bias.data = self.body[0].bias.data * 0.5
        self.calls += 1
        self.history.append(random.random() + np.random.rand())
        return out


def trained():
    model = Restless()
    optimizer = torch.optim.AdamW(model.parameters())
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    standardised_loss(model, batch_with_blanks()).backward()
    optimizer.step()
    return model, optimizer


def snapshot(model, optimizer, batch):
    tensors = [
        model.state_dict(),
        optimizer.state_dict()["state"],
        [p.grad for p in model.parameters()],
        batch,
    ]
    generators = [torch.get_rng_state(), model.generator.get_state(), np.random.get_state()[1]]
    numbers = [model.calls, len(model.history), hash(random.getstate()), np.random.get_state()[2]]
    return copy.deepcopy([tensors, generators, numbers])


def editing_loss(model, batch):
    return standardised_loss(model, (batch.pop("x").mul_(2), batch["y"]))


@pytest.mark.parametrize("blanks", [(), (2, 5)])
def test_nothing_is_changed(blanks):
    (model, optimizer), (x, y) = trained(), batch_with_blanks(*blanks)
    batch = {"x": x, "y": y}
    before, gradient = snapshot(model, optimizer, batch), model.embed.weight.grad
    found = diagnose(model, batch, editing_loss, optimizer=optimizer)
    assert (found and found.samples) == (list(blanks) or None)
    torch.testing.assert_close(snapshot(model, optimizer, batch), before, rtol=0, atol=0)
    assert model.embed.weight.grad is gradient


@pytest.mark.parametrize("error", [KeyError, RuntimeError, KeyboardInterrupt])
def test_nothing_is_changed_when_the_step_raises(error):
    def loss_fn(model, batch):
        standardised_loss(model, batch).backward()
        raise error

    (model, optimizer), batch = trained(), batch_with_blanks()
    before = snapshot(model, optimizer, batch)
    with pytest.raises(error):
        diagnose(model, batch, loss_fn, optimizer=optimizer)
    torch.testing.assert_close(snapshot(model, optimizer, batch), before, rtol=0, atol=0)
    assert torch._C._len_torch_dispatch_stack() == 0


@pytest.mark.parametrize("error", [KeyError("label"), AssertionError("wrong shape"), ValueError("no information")])
def test_an_error_is_not_put_down_to_a_nan_that_happens_to_be_near(error):
    def loss_fn(model, batch):
        missing = batch[0] / 0 * 0
        if len(missing):
            raise error

    with pytest.raises(type(error)):
        diagnose(small_model(), batch_with_blanks(), loss_fn)


def test_hooks_that_act_on_gradients_and_updates_do_not_fire():
    model, fired = small_model(), io.StringIO()  # unlike a list, a replay cannot undo it
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    optimizer.register_step_pre_hook(lambda *_: print("step", file=fired))
    model[0].weight.register_post_accumulate_grad_hook(lambda _: print("gradient", file=fired))
    assert diagnose(model, batch_with_blanks(), standardised_loss, optimizer=[optimizer]) is None
    assert not fired.getvalue()
    standardised_loss(model, batch_with_blanks()).backward()
    optimizer.step()
    assert fired.getvalue().split() == ["gradient", "step"]


def test_a_parameter_outside_the_model_gets_no_gradient():
    temperature = nn.Parameter(torch.zeros(()))
    found = diagnose(small_model(), batch_with_blanks(), lambda m, b: standardised_loss(m, b) + temperature.sqrt())
    assert (found.phase, found.op, temperature.grad) == ("backward", "SqrtBackward0", None)


@pytest.mark.parametrize(
    "context",
    [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu"), torch.autograd.detect_anomaly],
)
@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_it_works_whatever_the_caller_is_in_the_middle_of(context):
    def loss_fn(model, x):
        return model(x).square().sum(1).sqrt().mean()

    model = nn.Linear(6, 2, bias=False)
    model.weight.grad = torch.full((2, 6), torch.nan)
    with context():
        model(torch.ones(6))
        assert diagnose(model, batch_with_blanks()[0], loss_fn) is None
        assert diagnose(model, batch_with_blanks(3)[0], loss_fn).samples == [3]


def test_a_compiled_model_still_runs_compiled():
    runs = []

    def backend(graph, inputs):
        compiled = counter(graph, inputs)
        return lambda *args: runs.append(1) or compiled(*args)

    counter = CompileCounter()
    model = torch.compile(small_model(), backend=backend, fullgraph=True)
    standardised_loss(model, batch_with_blanks())
    assert diagnose(model, batch_with_blanks(4), standardised_loss).samples == [4]
    standardised_loss(model, batch_with_blanks())
    assert (len(runs), counter.frame_count) == (2, 1)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"model": print}, TypeError, "model must be a torch.nn.Module"),
        ({"loss_fn": 0.5}, TypeError, "loss_fn must be a function"),
        ({"optimizer": ["adam"]}, TypeError, "optimizer must be one or more"),
        ({"loss_fn": lambda model, batch: 1.0}, TypeError, "one element, not float"),
        ({"loss_fn": lambda model, batch: model(batch[0])}, TypeError, r"not shape \[8, 3\]"),
        ({"model": nn.LazyLinear(3)}, ValueError, "lazy parameters"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    usual = {"model": small_model(), "batch": batch_with_blanks(), "loss_fn": standardised_loss}
    with pytest.raises(error, match=message):
        diagnose(**usual | arguments)
