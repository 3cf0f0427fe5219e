import queue
import weakref

import pytest
import torch
from torch import nn

from tests.cases.loading import FAULTS, HEALTHY, Case, raises
from tests.diagnosis.steps import batch_with_blanks, once, small_model, standardised_loss

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("path", [path for path in FAULTS + HEALTHY if not raises(path)], ids=lambda path: path.stem)
def test_one_pass_changes_no_bit_and_names_no_innocent_sample(path, caplog):
    case, seen, results = Case(path), queue.SimpleQueue(), []  # a replay would undo what a hook puts in a list

    def recorded_loss(model, batch):
        loss = loss_fn(model, batch)
        seen.put(loss.detach())
        seen.put(torch.get_rng_state())
        return loss

    def keep_gradient(gradient):
        seen.put(gradient.clone())

    for is_traced in (False, True):
        model, optimizer, batch, loss_fn = case.build()
        for parameter in filter(lambda p: p.requires_grad, model.parameters()):
            parameter.register_hook(keep_gradient)
        if is_traced:
            found = once(model, batch, recorded_loss, optimizers=[optimizer])
        else:
            recorded_loss(model, batch).backward()
        results.append([seen.get() for _ in range(seen.qsize())])
    plain, traced = results
    # After a fault in the forward pass, the backward pass is not run.
    torch.testing.assert_close(
        traced, plain[:2] if found and len(traced) == 2 else plain, rtol=0, atol=0, equal_nan=True
    )
    assert (found and found.phase) == (case.expected and case.expected["phase"])
    if found and path.stem != "dropout_empties_a_sample":  # its one bad row is bad by chance
        assert found.samples in (None, case.expected["samples"])
    assert "Tracing failed" not in caplog.text


@pytest.mark.parametrize("blanks", [[5], [1, 6]])
def test_one_pass_names_blank_images(blanks):
    x, y = batch_with_blanks(*blanks)
    images = x.view(8, 2, 3).mul(10).to(torch.int16)
    found = once(small_model(), (images, y), lambda m, b: standardised_loss(m, (b[0].flatten(1).float() / 255, b[1])))
    assert (found.phase, found.op, found.samples, found.cause) == ("forward", "div", blanks, "batch")
    assert found.source == "scaled = x / x.std(dim=1, keepdim=True)"


@pytest.mark.parametrize("name", ["ctc_target_too_long", "two_views_in_a_list", "diffusion_noise_and_step_zero"])
def test_one_pass_follows_samples_through_a_loss_a_join_and_a_lookup(name):
    case = Case.named(name)
    model, _, batch, loss_fn = case.build()
    assert once(model, batch, loss_fn).samples == case.expected["samples"]


def test_a_sample_whose_nan_is_ignored_is_not_named():
    x, y = batch_with_blanks(1, 4, 6)
    y[4] = -100
    assert once(nn.Linear(6, 3), (x, y), standardised_loss).samples == [1, 6]


def test_no_sample_is_named_once_samples_have_mixed():
    x = torch.tensor([[1.0], [1.0], [1.0], [9.0]])
    found = once(nn.Linear(1, 1), x, lambda model, x: model((x - x.mean(0)).log()).sum())
    assert (found.op, found.samples) == ("log", None)


def test_one_pass_does_not_blame_most_of_a_batch():
    found = once(small_model(), batch_with_blanks(*range(7)), standardised_loss)
    assert (found.op, found.samples) == ("div", None)


def test_a_gradient_is_caught_before_clipping_and_zeroing_hide_it():
    def loss_fn(model, x):
        loss = model(x).square().sum(1).sqrt().mean()
        loss.backward()
        nn.utils.clip_grad_value_(model.parameters(), 1.0)
        model.zero_grad()
        return loss.detach()

    found = once(nn.Linear(6, 2, bias=False), batch_with_blanks(3)[0], loss_fn)
    assert (found.phase, found.op, found.tensor, found.samples) == ("backward", "SqrtBackward0", "weight", [3])


def test_a_step_with_its_own_backward_pass_is_still_a_fault_of_the_loss():
    def loss_fn(model, batch):
        loss = standardised_loss(model, batch)
        loss.backward()
        return loss.detach()

    found = once(nn.Linear(6, 3), batch_with_blanks(3), loss_fn)
    assert (found.phase, found.harm, found.op, found.samples) == ("forward", "the loss is NaN", "div", [3])


def test_its_own_failure_is_logged_and_not_raised(caplog, monkeypatch):
    monkeypatch.setattr("surefoot._diagnosis.taint.tensor_attributes", lambda *_: 1 / 0)
    assert once(nn.Linear(6, 3), batch_with_blanks(), standardised_loss) is None
    assert "Tracing failed" in caplog.text


@pytest.mark.parametrize("blanks", [(), (2,)])
def test_no_activation_is_kept_alive(blanks):
    freed = []

    @torch.no_grad()
    def loss_fn(model, x):
        hidden = model(x / x.std(1, keepdim=True))
        memory, result = weakref.ref(hidden.untyped_storage()), hidden * 2
        del hidden
        freed.append(memory() is None)
        return result.sum()

    assert bool(once(small_model(), batch_with_blanks(*blanks)[0], loss_fn)) == bool(blanks)
    assert freed == [True]
