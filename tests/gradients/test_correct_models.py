import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from surefoot import check_gradients
from tests.gradients.correct import CORRECT, OwnTypeOnly, classify, labelled, mlp, rescaled, squares
from tests.gradients.planted import tampering


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_model_passes(name):
    report = check_gradients(*CORRECT[name]())
    assert report.ok, report
    assert report.dtype == ("float32" if name.startswith("float32_only") else "float64")


@pytest.mark.parametrize("name", ["complex_weights", "max_pool_ties", "sparse_embedding_with_padding"])
def test_a_correct_model_passes_entry_by_entry(name):
    assert check_gradients(*CORRECT[name](), method="entries")


@settings(max_examples=25)
@given(
    layers=st.lists(st.sampled_from([nn.ReLU, nn.Tanh, nn.Dropout, nn.Hardtanh, nn.GELU]), max_size=4),
    exponent=st.integers(-12, 12),
    sign=st.sampled_from([1, -1]),
    seed=st.integers(0, 1000),
)
def test_the_verdict_does_not_depend_on_the_size_or_sign_of_the_loss(layers, exponent, sign, seed):
    def loss_fn(model, batch):
        return classify(model, batch) * sign * 10.0**exponent

    torch.manual_seed(seed)
    layers, batch = [layer() for layer in layers], labelled(8, 6)
    assert check_gradients(mlp(*layers), batch, loss_fn).verdict == "ok"
    wrong = mlp(*layers, tampering(lambda g: 1.01 * g))
    assert check_gradients(wrong, batch, loss_fn, only="0.bias").verdict == "failed"


def test_an_operation_without_a_float64_kernel_is_narrowed_alone():
    @torch.library.custom_op("surefoot_tests::sine", mutates_args=())
    def sine(x: torch.Tensor) -> torch.Tensor:
        if x.dtype == torch.float64:
            raise RuntimeError("not implemented for 'Double'")
        return x.sin()

    sine.register_autograd(
        lambda ctx, grad: grad * ctx.saved_tensors[0].cos(),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    report = check_gradients(mlp(), torch.randn(8, 6), lambda model, x: sine(model(x)).mean())
    assert (report.verdict, report.dtype) == ("ok", "float64")


def test_a_kernel_that_misreads_float64_is_checked_in_float32():
    report = check_gradients(mlp(), torch.randn(8, 6), lambda m, x: squares(m, x) * x.element_size())
    assert (report.verdict, report.dtype) == ("ok", "float32")
    assert "does not run in float64" in report.notes[0]


@pytest.mark.parametrize("seed", range(4))
def test_a_relu_network_of_zeros_passes(seed):
    torch.manual_seed(seed)
    model = mlp(nn.ReLU(), nn.Linear(16, 16), nn.ReLU())
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    assert check_gradients(model, labelled(8, 6), classify)


@pytest.mark.parametrize("seed", [1, 2])
def test_the_steady_bias_of_autocast_raises_no_doubt(seed):
    torch.manual_seed(seed)
    assert check_gradients(*CORRECT["autocast"]())


def test_gradients_that_are_all_rounding_in_float32_raise_no_doubt():
    model = nn.Sequential(nn.Linear(6, 8), nn.LayerNorm(8))
    report = check_gradients(model, torch.randn(4, 6), lambda model, x: model(x).sum())
    assert (report.verdict, report.notes) == ("ok", ())
    assert report.tensors[0].summary == "zero, within the rounding noise"


def unseeded_noise():
    draws = iter(torch.rand(10_000).tolist())
    return mlp(), labelled(8, 6), lambda model, batch: classify(model, batch) + next(draws) / 100


def bfloat16_only():
    return mlp(OwnTypeOnly(torch.bfloat16)).bfloat16(), labelled(8, 6, dtype=torch.bfloat16), classify


def wrong_in_bfloat16_alone():
    layer = tampering(lambda g: g * (1.2 if g.dtype == torch.bfloat16 else 1))
    return mlp(layer).bfloat16(), labelled(8, 6, dtype=torch.bfloat16), classify


def accuracy_as_the_loss():
    return mlp(), labelled(2, 6), lambda model, batch: (model(batch[0]).argmax(1) == batch[1]).float().mean()


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (bfloat16_only, "noise"),
        (lambda: rescaled(1, 1e20), "noise"),
        (lambda: rescaled(torch.nan, 0), "the loss is nan"),
        (unseeded_noise, "differs between identical calls"),
        (wrong_in_bfloat16_alone, "in bfloat16 it differs by more than rounding explains"),
        (accuracy_as_the_loss, "gives no tensor a gradient"),
    ],
)
def test_what_cannot_be_judged_is_inconclusive_and_says_why(build, reason):
    report = check_gradients(*build())
    assert (report.verdict, report.ok, report.failures) == ("inconclusive", False, [])
    assert reason in report.tensors[0].summary


@pytest.mark.parametrize("seed", [3, 10])
@pytest.mark.parametrize(
    "function",
    [torch.remainder, lambda a, b: (a * b).round() + a * b, lambda a, b: torch.div(a, b, rounding_mode="floor")],
    ids=["remainder", "round", "floor"],
)
def test_a_function_with_jumps_does_not_fail(function, seed):
    torch.manual_seed(seed)
    batch = [(torch.rand(shape) * 18 - 9).double().requires_grad_() for shape in ((10, 1, 5), (1, 10, 5))]
    weights = torch.cos(torch.arange(500.0) * 1.7 + 0.3).view(10, 10, 5)
    assert check_gradients(nn.Module(), batch, lambda _, pair: (function(*pair) * weights).sum()).verdict != "failed"


def test_an_empty_input_is_refused_as_empty():
    with pytest.raises(ValueError, match="is empty or needs no gradient"):
        check_gradients(nn.Module(), torch.zeros(0, 3, requires_grad=True), lambda _, x: x.sum())


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["lstm", "dropout", "convolution_with_batch_norm_and_max_pool"])
def test_a_correct_model_passes_on_a_gpu(name):
    with torch.device("cuda"):
        problem = CORRECT[name]()
    state = torch.cuda.get_rng_state()
    assert check_gradients(*problem)
    assert torch.equal(state, torch.cuda.get_rng_state())
