import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from surefoot._diagnosis import Trace
from tests.cases.loading import FAULTS, HEALTHY, Case, raises
from tests.diagnosis.steps import batch_with_blanks, small_model, standardised_loss

pytestmark = pytest.mark.filterwarnings("ignore")


def distance_loss(model, x):
    return model(x).square().sum(1).sqrt().mean()


@pytest.mark.parametrize("path", [path for path in FAULTS + HEALTHY if not raises(path)], ids=lambda path: path.stem)
def test_one_pass_changes_no_bit_and_names_no_innocent_sample(path, caplog):
    case, results = Case(path), []
    for is_traced in (False, True):
        model, optimizer, batch, loss_fn = case.build()
        trace = Trace(model, batch)
        if is_traced:
            trace.start()
        loss = loss_fn(model, batch)
        loss.backward()
        trace.stop()
        results.append([loss, [p.grad for p in model.parameters()], torch.get_rng_state()])
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)
    found = trace.explain([optimizer])
    assert (found and found.phase) == (case.expected and case.expected["phase"])
    if found and path.stem != "dropout_empties_a_sample":  # its one bad row is bad by chance
        assert found.samples in (None, case.expected["samples"])
    assert "Tracing failed" not in caplog.text


@pytest.mark.parametrize("blanks", [[5], [1, 6]])
def test_one_pass_names_blank_images(blanks):
    model, (x, y) = small_model(), batch_with_blanks(*blanks)
    images = x.view(8, 2, 3).mul(10).to(torch.int16)
    with Trace(model, (images, y)) as trace:
        standardised_loss(model, (images.flatten(1).float() / 255, y)).backward()
    found = trace.explain()
    assert (found.phase, found.op, found.samples, found.cause) == ("forward", "div", blanks, "batch")
    assert found.source == "scaled = x / x.std(dim=1, keepdim=True)"


@pytest.mark.parametrize("name", ["ctc_target_too_long", "two_views_in_a_list", "diffusion_noise_and_step_zero"])
def test_one_pass_follows_samples_through_a_loss_a_join_and_a_lookup(name):
    case = Case.named(name)
    model, _, batch, loss_fn = case.build()
    with Trace(model, batch) as trace:
        loss_fn(model, batch).backward()
    assert trace.explain().samples == case.expected["samples"]


def test_a_sample_whose_nan_is_ignored_is_not_named():
    model, (x, y) = nn.Linear(6, 3), batch_with_blanks(1, 4, 6)
    y[4] = -100
    with Trace(model, (x, y)) as trace:
        trace.observe("loss", standardised_loss(model, (x, y)))
    assert trace.explain().samples == [1, 6]


def test_no_sample_is_named_once_samples_have_mixed():
    model, x = nn.Linear(1, 1), torch.tensor([[1.0], [1.0], [1.0], [9.0]])
    with Trace(model, x) as trace:
        model((x - x.mean(0)).log()).sum().backward()
    assert (trace.explain().op, trace.explain().samples) == ("log", None)


@pytest.mark.parametrize("blanks", [(), (3,)])
def test_a_gradient_is_caught_before_scaling_clipping_and_zeroing_hide_it(blanks):
    model, (x, _) = nn.Linear(6, 2, bias=False), batch_with_blanks(*blanks)
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.1), torch.amp.GradScaler("cpu")
    with Trace(model, x) as trace:
        scaler.scale(distance_loss(model, x)).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        nn.utils.clip_grad_value_(model.parameters(), 1.0)
        optimizer.zero_grad()
    found = trace.explain([optimizer])
    expected = ("backward", "SqrtBackward0", "weight", [3]) if blanks else None
    assert (found and (found.phase, found.op, found.tensor, found.samples)) == expected


@pytest.mark.parametrize("as_number", [False, True])
def test_a_harmed_metric_is_a_fault(as_number):
    model, (x, y) = small_model(), batch_with_blanks()
    with Trace(model, (x, y)) as trace:
        trace.observe("loss", standardised_loss(model, (x, y)))
        recall = (y == 7).sum() / (y == 7).sum()
        trace.observe("recall", recall.item() if as_number else recall)
    assert (trace.explain().harm, trace.explain().op) == ("the metric recall is NaN", "div")


def test_the_second_of_two_backward_passes_is_followed():
    model = nn.ModuleDict({"critic": nn.Linear(6, 1), "generator": nn.Linear(6, 6, bias=False)})
    x, _ = batch_with_blanks(2)
    with Trace(model, x) as trace:
        F.softplus(model["critic"](x)).mean().backward()
        distance_loss(model["generator"], x).backward()
    assert (trace.explain().tensor, trace.explain().samples) == ("generator.weight", [2])


def test_it_can_be_stopped_from_a_step_hook_inside_another_mode():
    model, batch = small_model(), batch_with_blanks(2)
    optimizer, trace = torch.optim.SGD(model.parameters(), lr=0.1), Trace(model, batch)
    optimizer.register_step_pre_hook(lambda *_: trace.stop())
    trace.start()
    trace.start()
    with FlopCounterMode(display=False) as counter:
        standardised_loss(model, batch).backward()
        optimizer.step()
        counted = counter.get_total_flops()
        model(batch[0])
        assert counter.get_total_flops() > counted
    trace.stop()
    assert trace.explain().samples == [2]
    assert torch._C._len_torch_dispatch_stack() == 0
    assert torch.autograd.is_multithreading_enabled()


def test_its_own_failure_is_logged_and_not_raised(caplog):
    class Unreadable(dict):
        def items(self):
            raise OSError("gone")

    model = small_model()
    with Trace(model, Unreadable()) as trace:
        standardised_loss(model, batch_with_blanks()).backward()
    assert trace.explain() is None
    assert "Tracing failed" in caplog.text


@pytest.mark.parametrize("blanks", [(), (2,)])
def test_no_activation_is_kept_alive(blanks):
    model, (x, _) = small_model(), batch_with_blanks(*blanks)
    with Trace(model, x), torch.no_grad():
        hidden = model(x / x.std(1, keepdim=True))
        memory = weakref.ref(hidden.untyped_storage())
        result = hidden * 2
        del hidden
        assert memory() is None
        assert result.isnan().any() == bool(blanks)
