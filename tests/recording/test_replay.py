"""A replay gives the value and the gradients that the step gave."""

import gc
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from surefoot._recording import recorder
from tests.recording.loops import end_backward_pass, listening, record, replay


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 4))


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(x.detach().numpy() * 2)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 7


def draws_that_are_not_needed(model, x):
    torch.randn(100)
    noisy = F.dropout(x)
    next(iter(DataLoader(range(9), shuffle=True)))
    model(x)
    return (model(noisy) * torch.empty(4).normal_(generator=torch.Generator().manual_seed(1))).sum()


def autocast_in_part(model, x):
    with torch.autocast("cpu"):
        y = model(x) @ x.T
    with torch.no_grad():
        weight = y.float().exp()
    return ((y.float() @ x) * weight[:, :1]).sum()


def writes_through_views(model, x):
    x[:, 0].mul_(3)
    out = torch.zeros(8, 4)
    for row in range(0, 8, 4):
        out[row : row + 4] = model(x[row : row + 4])
    out.T[1].add_(1)
    return out.square().sum()


def input_overwritten_afterwards(model, x):
    loss = model(x + 1).sum()
    x.numpy()[:] = 0
    return loss


def module_that_edits_its_input(model, x):
    return model(nn.LeakyReLU(inplace=True)(x)).sum() + x.sum()


def teacher_in_eval_mode(model, x):
    with torch.no_grad():
        target = model.eval()(x)
    return F.mse_loss(model.train()(x), target)


def gradient_penalty(model, x):
    (slope,) = torch.autograd.grad(model(x.requires_grad_()).square().sum(), x, create_graph=True)
    return slope.square().sum()


def closure_under_vmap(model, x):
    centre = model(x).mean(0)
    return torch.vmap(lambda row: row @ centre)(x).square().sum()


def distribution(model, x):
    policy = torch.distributions.Normal(model(x), 1.0)
    choice = torch.distributions.Categorical(logits=model(x))
    return policy.log_prob(policy.sample()).sum() + choice.log_prob(choice.sample()).sum()


STEPS = {
    **{
        step.__name__: step
        for step in (
            draws_that_are_not_needed,
            autocast_in_part,
            writes_through_views,
            input_overwritten_afterwards,
            module_that_edits_its_input,
            teacher_in_eval_mode,
            gradient_penalty,
            closure_under_vmap,
            distribution,
        )
    },
    "forward_called_directly": lambda model, x: model.forward(x).sum() + model[0].weight.norm(),
    "custom_function": lambda model, x: Doubled.apply(model(x)).square().sum(),
    "checkpoint": lambda model, x: checkpoint(lambda h: model(h).sin(), x, use_reentrant=False).sum(),
    "reentrant": lambda model, x: checkpoint(lambda h: model(h).sin(), model(x), use_reentrant=True).sum(),
    "numpy_input": lambda model, x: model(torch.as_tensor(np.ones((8, 4), np.float32))).sum(),
    "cross_entropy": lambda model, x: F.binary_cross_entropy(model(x).sigmoid(), x.sigmoid()),
}


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return [parameter.grad for parameter in model.parameters()]


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("is_handed", [False, True])
@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_recording_changes_nothing_and_replays_exactly(step, is_handed):
    model, x = make_model(), torch.randn(8, 4)
    plain = step(model, x)
    expected = plain.detach(), gradients(model, plain), torch.get_rng_state()

    model, x = make_model(), torch.randn(8, 4)
    with listening():
        recorder.restart({"x": x} if is_handed else None)
        loss = step(model, x)
        recording = recorder.capture(loss)
        assert_same((loss.detach(), gradients(model, loss), torch.get_rng_state()), expected)
    for _ in range(2):
        again = replay(recording, model)
        assert_same((again.detach(), gradients(model, again)), expected[:2])
    assert recording.gap is None


EDITS = [
    lambda a, b: a + b,
    lambda a, b: a.clone(),
    lambda a, b: a.T,
    lambda a, b: a.detach(),
    lambda a, b: a.mul_(0.5),
    lambda a, b: a.add_(b.clone()),
    lambda a, b: (a[1].neg_(), a)[1],
    lambda a, b: (a.__setitem__(2, b[0].clone()), a)[1],
    lambda a, b: a[torch.randperm(4)],
    lambda a, b: F.dropout(a),
    lambda a, b: torch.randn_like(a),
    lambda a, b: torch.stack([a[0], b[1], a[3], b[3]]),
]


@settings(max_examples=60)
@given(st.lists(st.tuples(st.sampled_from(range(len(EDITS))), st.integers(0, 9), st.integers(0, 9)), max_size=8))
def test_any_mix_of_views_writes_and_draws_replays_exactly(program):
    tensors = [torch.arange(16.0).view(4, 4), torch.ones(4, 4)]

    def step():
        for edit, first, second in program:
            tensors.append(EDITS[edit](tensors[first % len(tensors)], tensors[second % len(tensors)]))
        return (tensors[-1].cumsum(0) * tensors[len(tensors) // 2].cumsum(1)).sum()

    value, recording = record(step)
    assert_same([replay(recording), replay(recording)], [value, value])
    assert recording.gap is None


def test_a_kept_recording_holds_no_activation_and_uses_later_weights():
    model, x, activations = make_model().eval(), torch.randn(8, 4), []
    model[0].register_forward_hook(lambda module, args, output: activations.append(weakref.ref(output)))
    gc.disable()
    try:
        recording = record(lambda: model(x).square().sum())[1]
        assert activations[0]() is None
    finally:
        gc.enable()
    nn.init.ones_(model[0].weight)
    assert_same(replay(recording), model(x).square().sum())
    assert (recording.nbytes, recording.modules) == (x.nbytes, [model])


def test_a_generators_output_outlives_the_discriminators_update():
    generator, critic = make_model(), make_model()
    with listening():
        fake = generator(torch.randn(8, 4))
        critic(fake.detach()).sum().backward()
        end_backward_pass()
        recorder.restart()
        loss = critic(fake).sum()
        recording = recorder.capture(loss)
    assert_same(gradients(generator, replay(recording)), gradients(generator, loss))
    assert (recording.modules, recording.gap) == ([generator, critic], None)


def test_a_hidden_state_is_replayed_as_it_was_without_the_steps_before():
    model, hidden, kept = nn.GRU(3, 4), torch.zeros(1, 2, 4), []
    with listening():
        for _ in range(6):
            out, hidden = model(torch.randn(5, 2, 3), hidden.detach())
            kept.append((loss := out.sum(), recorder.capture(loss)))
            loss.backward()
            end_backward_pass()
    for loss, recording in kept:
        assert_same(replay(recording), loss)
        assert recording.gap is None
    assert list(recording.inputs) == ["input", "hx"]


def test_a_feature_taken_by_a_hook_is_computed_again():
    model, features = make_model(), []
    model[0].register_forward_hook(lambda module, args, output: features.append(output))
    loss, recording = record(lambda: model(torch.randn(8, 4)).sum() + features[0].square().sum())
    assert_same(gradients(model, replay(recording)), gradients(model, loss))
    assert recording.gap is None


def test_a_function_bound_before_the_recording_is_one_call():
    model, doubled = make_model(), Doubled.apply
    loss, recording = record(lambda: doubled(model(torch.randn(8, 4))).square().sum())
    assert_same(gradients(model, replay(recording)), gradients(model, loss))
    assert recording.gap is None


def test_a_tensor_in_an_attribute_is_a_gap_once_it_changes():
    model, x = make_model(), torch.randn(8, 4)
    model[0].state = torch.zeros(4)
    recording = record(lambda: model(x).sum())[1]
    assert recording.gap is None
    model[0].state = model[0].state + 1
    assert recording.gap.startswith("Linear.state carries")


def test_what_the_recording_cannot_follow_is_a_gap():
    model, x, large = make_model(), torch.randn(8, 4), torch.randn(2**19, 4)
    assert ".item()" in record(lambda: model(x).sum() / x.std().item())[1].gap
    assert ".numpy()" in record(lambda: model(torch.from_numpy(x.exp().numpy() + 1)).sum())[1].gap
    earlier = model(x)
    assert "could not see" in record(earlier.sum)[1].gap
    recording = record(lambda: model[0](large).sum())[1]
    assert recording.gap is None
    large.zero_()
    assert "overwritten" in recording.gap


def test_logging_the_last_loss_is_no_gap_in_the_next_step():
    model = make_model()
    with listening():
        for _ in range(3):
            recording = recorder.capture(loss := model(torch.randn(8, 4)).sum())
            loss.backward()
            end_backward_pass()
            recorder.restart()
            loss.item(), loss.detach().item()
    assert recording.gap is None


def test_a_value_from_elsewhere_has_no_recording():
    outside = torch.ones(())
    with listening():
        assert recorder.capture(outside) is None
        assert recorder.capture(None) is None
