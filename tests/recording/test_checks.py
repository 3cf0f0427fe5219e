"""Functions that raise on a NaN let a step that will be skipped go on, and raise as ever otherwise."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Bernoulli, Beta, Categorical, Normal

from surefoot._recording import recorder
from tests.devices import counted_syncs
from tests.recording.loops import diagnose, listening


def own_sample(distribution):
    return distribution.log_prob(distribution.sample()).mean()


KERNELS = {
    "function": lambda h: F.binary_cross_entropy(h.sigmoid(), torch.ones_like(h)),
    "module": lambda h: nn.BCELoss(reduction="none")(h.sigmoid(), torch.ones_like(h)).sum(),
    "multinomial": lambda h: h.gather(1, torch.multinomial(h.softmax(1), 1)).mean(),
    "method": lambda h: h.gather(1, h.softmax(1).multinomial(num_samples=2)).mean(),
}
LOSSES = KERNELS | {
    "normal": lambda h: own_sample(Normal(h, h.exp())),
    "categorical": lambda h: own_sample(Categorical(logits=h)),
    "bernoulli": lambda h: own_sample(Bernoulli(h.sigmoid())),
    "beta": lambda h: own_sample(Beta(h.exp(), h.exp())),
    "log_prob": lambda h: Normal(0.0, 1.0).log_prob(h).mean(),
}


class Head(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.linear, self.loss = nn.Linear(4, 3), loss

    def forward(self, x):
        return self.loss(self.linear(x))


def bad_batch():
    x = torch.randn(8, 4)
    x[5, 0] = math.nan
    return x


@pytest.mark.parametrize("in_module", [False, True])
@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_a_nan_is_let_through_only_for_a_step_that_is_skipped(loss, in_module):
    model, x = Head(loss), bad_batch()
    step = model if in_module else model.forward
    with listening(skips=True) as notes:
        step(x).backward()
    assert not notes.errors
    assert diagnose(model, notes.invalid[0][1]).samples == [5]

    with pytest.raises((RuntimeError, ValueError)) as plain:
        step(x)
    with listening(skips=False) as notes, pytest.raises(plain.type) as recorded:
        step(x)
    assert str(recorded.value) == str(plain.value)
    assert [error for error, _ in notes.errors] == [recorded.value]


def test_a_negative_standard_deviation_is_a_fault():
    std = nn.Parameter(torch.tensor([1.0, -0.1]))
    with listening(skips=True) as notes:
        own_sample(Normal(torch.zeros(2), std)).backward()
    assert "scale" in str(notes.invalid[0][0])
    assert std.grad is not None


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: F.binary_cross_entropy(torch.tensor([2.0]), torch.ones(1)),
        lambda: Bernoulli(torch.tensor(2.0)),
        lambda: Normal(torch.zeros(2), 1).log_prob(torch.full((3,), math.nan)),
    ],
)
def test_other_mistakes_still_raise(mistake):
    with listening(skips=True) as notes, pytest.raises((RuntimeError, ValueError)):
        mistake()
    assert not notes.invalid


def test_an_error_late_in_an_evaluation_has_a_recording():
    model = Head(LOSSES["categorical"])
    with listening() as notes, torch.no_grad():
        for _ in range(40):
            model(torch.randn(8, 4))
        with pytest.raises(ValueError, match="logits"):
            model(bad_batch())
    assert diagnose(model, notes.errors[0][1]).samples == [5]


@pytest.mark.gpu
@pytest.mark.parametrize("loss", KERNELS.values(), ids=KERNELS)
def test_on_an_accelerator_the_check_is_deferred_and_changes_no_healthy_bit(loss):
    model, x, bad = Head(loss).cuda(), torch.randn(8, 4).cuda(), bad_batch().cuda()

    def step(x):
        torch.manual_seed(0)
        value = model(x)
        return value, *torch.autograd.grad(value, model.linear.weight)

    expected = step(x)
    with listening() as notes, counted_syncs() as syncs:
        healthy, flags = step(x), recorder.take_flags()
        (faulty, _), bad_flags = step(bad), recorder.take_flags()
    torch.testing.assert_close(healthy, expected, rtol=0, atol=0)
    assert not syncs
    assert [float(flag) for flag in flags] == [0]
    assert [bool(tensor.isnan()) for tensor in (faulty, *bad_flags)] == [True, True]
    assert not notes.invalid
