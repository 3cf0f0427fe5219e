import inspect

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from surefoot import check_gradients
from tests.gradients.correct import CORRECT, Net, OwnTypeOnly, adapter, classify, labelled, mlp, squares
from tests.gradients.planted import BUGS, Tampered, around, scale_entry, tampering, with_backward


def blamed(report):
    return [(culprit.module, culprit.name) for culprit in report.culprits]


def places(report):
    return [(failure.name, failure.index) for failure in report.failures]


@pytest.mark.parametrize("name", BUGS)
def test_a_bug_fails_the_tensors_before_it_and_is_named(name):
    report = check_gradients(*around(BUGS[name].layer()))
    assert not report.ok
    assert {failure.name for failure in report.failures} == {"0.weight", "0.bias"}
    assert blamed(report) == [("2", BUGS[name].culprit)]


@pytest.mark.parametrize(
    ("name", "summary"),
    [
        ("doubled", "twice too large"),
        ("negated", "has the wrong sign"),
        ("a_thousandth_too_large", "1.001 times what it should be"),
        ("detached", "affects the loss but gets no gradient"),
        ("zeroed", "affects the loss but its gradient is zero"),
        ("nan", "6 of 96 values are not finite"),
        ("wrong_in_float32_alone", "twice too large; only in float32"),
    ],
)
def test_a_wholly_wrong_tensor_gets_a_summary_and_a_few_entries(name, summary):
    (tensor,) = check_gradients(*around(BUGS[name].layer()), only="0.weight").tensors
    assert tensor.summary.startswith(summary)
    assert 1 <= len(tensor.failures) <= 8


def test_one_entry_in_a_million_is_named_with_a_thousandth_of_the_passes():
    model = mlp(nn.ReLU(), nn.Linear(1000, 1000), nn.ReLU(), width=1000)
    batch = labelled(16, 6)
    (true,) = torch.autograd.grad(classify(model, batch), model[2].weight)
    index = (617, 283)
    model[2].weight.register_hook(scale_entry(index, 1.1))
    report = check_gradients(model, batch, classify)
    assert places(report) == [("2.weight", index)]
    assert report.failures[0].numerical == pytest.approx(true[index].item(), rel=1e-3)
    assert report.failures[0].analytical == pytest.approx(1.1 * true[index].item(), rel=1e-3)
    assert report.forward_passes * 1000 < 4 * sum(p.numel() for p in model.parameters())


@settings(max_examples=15)
@given(entries=st.sets(st.tuples(st.integers(0, 15), st.integers(0, 5)), min_size=1, max_size=5))
def test_exactly_the_wrong_entries_are_found(entries):
    torch.manual_seed(0)
    model = mlp(nn.Tanh())
    for index in entries:
        model[0].weight.register_hook(scale_entry(index, 0.9))
    report = check_gradients(model, labelled(8, 6), classify)
    assert sorted(places(report)) == [("0.weight", index) for index in sorted(entries)]


@pytest.mark.parametrize("method", ["directions", "entries"])
@pytest.mark.parametrize(
    ("name", "index"),
    [
        ("relu_exactly_at_zero", (3,)),
        ("channels_last_transposed_convolution", (3, 1, 0, 2)),
        ("complex_weights", (1, 2)),
        ("sparse_embedding_with_padding", (7, 1)),
        ("float32_only", (5, 2)),
        ("float32_inside_numpy", (5, 2)),
        ("bfloat16", (5, 2)),
        ("negative_loss", (5, 2)),
        ("huge_loss", (5, 2)),
    ],
)
def test_one_wrong_entry_is_found_in_an_awkward_model(name, index, method):
    model, batch, loss_fn = CORRECT[name]()
    path, parameter = next((n, p) for n, p in model.named_parameters() if p.ndim == len(index))
    factors = torch.ones(parameter.shape)
    factors[index] = 1.25
    parameter.register_hook(lambda grad: grad * factors.to(grad.dtype))
    report = check_gradients(model, batch, loss_fn, method=method, only=path)
    assert places(report) == [(path, index)]
    assert report.failures[0].analytical == pytest.approx(1.25 * report.failures[0].numerical, rel=0.03)


def test_a_failure_has_values_that_can_be_worked_out_by_hand():
    cube = with_backward("Cube", lambda x: x**3, lambda x, grad: grad * 2 * x**2)
    x = torch.tensor(2.0, requires_grad=True)
    (failure,) = check_gradients(cube, {"x": x}, lambda model, batch: model(batch["x"])).failures
    assert (failure.name, failure.index, failure.value, failure.analytical) == ("batch.x", (), 2, 8)
    assert (failure.numerical, failure.error, failure.relative_error) == pytest.approx((12, 4, 1 / 3))


@pytest.mark.parametrize("backward", [lambda x, grad: x.cos(), lambda x, grad: grad.abs() * x.cos()])
def test_a_backward_that_ignores_grad_output_is_found_under_a_plain_sum(backward):
    model = nn.Sequential(nn.Linear(6, 3), with_backward("Sine", torch.sin, backward))
    report = check_gradients(model, torch.randn(4, 6), lambda model, x: model(x).sum())
    assert blamed(report) == [("1", "Sine")]
    assert all("grad_output" in tensor.summary for tensor in report.tensors)


def test_a_forgotten_conjugate_is_found():
    model, x, _ = CORRECT["complex_weights"]()
    square = with_backward("Square", torch.square, lambda z, grad: grad * 2 * z)
    report = check_gradients(model, x, lambda model, x: square(model(x)).real.sum())
    assert blamed(report) == [(None, "Square")]
    assert isinstance(report.failures[0].numerical, complex)


def test_a_small_error_is_found_in_a_model_that_refuses_float64():
    report = check_gradients(mlp(OwnTypeOnly(), nn.ReLU(), tampering(lambda g: 1.02 * g)), labelled(8, 6), classify)
    assert (report.verdict, report.dtype) == ("failed", "float32")


def test_a_parameter_detached_at_construction_is_found():
    model = Net(lambda m, x: x @ m.kept, weight=nn.Parameter(torch.randn(3, 6)))
    model.kept = model.weight.t()
    assert check_gradients(model, torch.randn(4, 6), squares)
    model.kept = model.weight.detach().t()
    assert "no gradient" in check_gradients(model, torch.randn(4, 6), squares).tensors[0].summary


@pytest.mark.parametrize(
    ("between", "culprit"), [(lambda x: Tampered.apply(x, torch.neg), "Tampered"), (torch.detach, "Net")]
)
def test_a_bug_behind_a_layer_that_starts_at_zero_is_found(between, culprit):
    report = check_gradients(*adapter(between))
    assert "1.down" in {failure.name for failure in report.failures}
    assert blamed(report) == [("1", culprit)]


@pytest.mark.parametrize("factor", [0, 2])
def test_a_gradient_far_below_the_others_is_judged_by_its_own_size(factor):
    model, batch, loss_fn = CORRECT["vanishing_gradients"]()
    model[0].weight.register_hook(lambda grad: factor * grad)
    report = check_gradients(model, batch, loss_fn)
    assert {failure.name for failure in report.failures} == {"0.weight"}
    assert blamed(report) == [("0", "Linear")]


@pytest.mark.parametrize(("first", "weight"), [(nn.Identity, 1e-9), (OwnTypeOnly, 2e-3)])
def test_a_detached_parameter_that_barely_moves_the_loss_is_found(first, weight):
    shift = Net(lambda m, x: x + weight * m.shift.detach(), shift=nn.Parameter(torch.randn(16)))
    report = check_gradients(mlp(first(), shift), labelled(8, 6), classify)
    assert {failure.name for failure in report.failures} == {"2.shift"}


def test_a_cell_that_is_wrong_only_at_a_late_time_step_is_named():
    def unroll(m, x):
        for step in range(20):
            x = m.cell(x, torch.neg if step == 15 else torch.clone)
        return x

    layer = Net(unroll, cell=Net(lambda _, x, tamper: Tampered.apply(x, tamper)))
    assert blamed(check_gradients(*around(layer))) == [("2.cell", "Tampered")]


def test_only_the_wrong_one_of_two_functions_in_a_module_is_named():
    right = with_backward("Right", torch.sin, lambda x, grad: grad * x.cos()).function
    report = check_gradients(*around(Net(lambda m, x: right(m, Tampered.apply(right(m, x), torch.neg)))))
    (culprit,) = report.culprits
    assert (culprit.module, culprit.name, culprit.is_function) == ("2", "Tampered", True)
    assert (culprit.filename, culprit.lineno) == (
        inspect.getfile(Tampered),
        inspect.getsourcelines(Tampered.backward)[1],
    )


def test_two_bugs_in_a_row_are_both_named():
    model = mlp(tampering(torch.neg), nn.Linear(16, 16), BUGS["one_branch_detached"].layer())
    assert blamed(check_gradients(model, labelled(8, 6), classify)) == [("1", "Tampered"), ("3", "Net")]


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_bug_is_named_through_a_checkpoint(reentrant):
    layer = Net(lambda m, x: checkpoint(m.inner, x, use_reentrant=reentrant), inner=tampering(torch.neg))
    assert blamed(check_gradients(*around(layer))) == [("2.inner", "Tampered")]


def test_a_bug_in_the_loss_function_is_not_blamed_on_the_model():
    report = check_gradients(mlp(), torch.randn(8, 6), lambda m, x: (m(x) * m(x).detach()).sum())
    assert blamed(report) == [(None, None)]
    assert report.culprits[0].filename == __file__


def test_a_bug_is_named_inside_a_transformer_that_fills_a_cache():
    model, batch, loss_fn = CORRECT["gpt2"]()
    model.transformer.h[1].mlp.act = BUGS["input_taken_for_output"].layer()
    report = check_gradients(model, batch, loss_fn, only="*.wpe.weight")
    assert blamed(report) == [("transformer.h.1.mlp.act", "Sigmoid")]


def ctc(log_probs):
    return nn.CTCLoss()(log_probs, torch.tensor([[1, 2]]), [6], [2])


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (ctc, "CTC loss"),
        (lambda x: torch.distributions.Gamma(x.exp(), 1).rsample(), "rsample"),
        (lambda x: torch.distributions.Beta(x.exp(), 1).rsample(), "rsample"),
        (lambda x: nn.functional.gumbel_softmax(x, hard=True)[..., 0], "gumbel_softmax"),
        (lambda x: torch.fake_quantize_per_tensor_affine(x.float(), 1.0, 0, -9, 9), "Fake quantization"),
    ],
)
def test_the_inexact_derivatives_of_torch_are_explained(function, words):
    x = torch.randn(6, 1, 4).log_softmax(-1).requires_grad_()
    report = check_gradients(nn.Module(), x, lambda _, x: function(x).sum())
    assert not report.ok
    assert any(words in note for note in report.notes)


def test_ctc_after_log_softmax_is_not_blamed_for_another_bug():
    layer, x = tampering(torch.neg), torch.randn(1, 6, 4, requires_grad=True)
    report = check_gradients(layer, x, lambda layer, x: ctc(layer(x).log_softmax(-1).transpose(0, 1)))
    assert (blamed(report), report.notes) == ([("", "Tampered")], ())


def test_the_search_keeps_to_its_budget_and_still_gives_each_tensor_an_entry():
    model = mlp(*(nn.Linear(16, 16) for _ in range(12)), tampering(torch.neg))
    counts = [len(tensor.failures) for tensor in check_gradients(model, labelled(8, 6), classify).tensors]
    assert (counts[0], counts[-3], counts[-2:]) == (3, 1, [0, 0])
