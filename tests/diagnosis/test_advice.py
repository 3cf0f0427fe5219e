"""The advice must fit the evidence: counts, settings, libraries, embedding rows, invalid arguments, raw kernels."""

import ctypes
import threading

import numpy as np
import pytest
import torch
from torch import distributions as D
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from surefoot import diagnose
from tests.diagnosis.steps import batch_with_blanks


def llama(**options):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    return LlamaForCausalLM(LlamaConfig(vocab_size=32, **sizes, **options))


@pytest.mark.parametrize("count", [None, 0, torch.tensor(0)])
@pytest.mark.parametrize(("size", "samples"), [(1, [0]), (3, None)])
def test_a_batch_with_no_labels_says_so_however_its_loss_is_averaged(count, size, samples):
    batch = {"input_ids": torch.ones(size, 4, dtype=torch.long), "labels": torch.full((size, 4), -100)}
    found = diagnose(llama(), batch, lambda model, b: model(**b, num_items_in_batch=count).loss)
    assert (found.samples, found.cause) == (samples, "batch")
    assert "Every label of the batch is ignored" in found.hint
    assert "Truncation" in found.hint


@pytest.mark.parametrize(
    ("divisor", "cause", "explanation"),
    [
        (lambda model, y: model.steps, "model", "the model's steps"),
        (lambda model, y: model.steps.float(), "model", "the model's steps"),
        (lambda model, y: 0.0, "model", "the Python number 0"),
        (lambda model, y: (y == 7).sum(), "batch", "a count of zero"),
        (lambda model, y: (y == 7).float().sum(), "batch", "a count of zero"),
        (lambda model, y: (y == 7).half().sum() + 0, "batch", "a count of zero"),
    ],
)
def test_a_count_or_a_setting_of_zero_gets_no_epsilon(divisor, cause, explanation):
    model = nn.Linear(6, 3)
    model.register_buffer("steps", torch.tensor(0))
    found = diagnose(model, batch_with_blanks(), lambda m, b: (m(b[0]) / divisor(m, b[1])).sum())
    assert (found.cause, explanation in found.hint) == (cause, True)
    assert "epsilon" not in found.hint
    assert "ignored" not in found.hint


def test_a_librarys_line_is_shown_in_place_of_its_training_loop_and_gets_no_epsilon(tmp_path):
    library = {}
    source = "def fit(model, x):\n    return model(x / x.std(1, keepdim=True)).sum()\n"
    path = tmp_path / "site-packages" / "trainer.py"
    path.parent.mkdir()
    path.write_text(source)
    exec(compile(source, str(path), "exec"), library)
    found = diagnose(nn.Linear(6, 1), batch_with_blanks(2)[0], lambda model, x: library["fit"](model, x))
    assert (found.filename, found.lineno, found.samples) == (str(path), 2, [2])
    assert "standard deviation" in found.hint
    assert "epsilon" not in found.hint


@pytest.mark.parametrize(
    ("tied", "rows", "samples"), [(False, 4, [1, 3]), (False, 2, [1]), (True, 4, None), (False, 0, [0])]
)
def test_a_nan_embedding_row_names_the_token_and_the_samples_that_use_it(tied, rows, samples):
    model = llama(tie_word_embeddings=tied)
    model.model.embed_tokens.weight.data[[29, 30]] = torch.nan
    ids = torch.tensor([[1, 2, 3, 4], [1, 29, 3, 4]] * 2)
    found = diagnose(model, ids[:rows] if rows else ids[1:2], lambda model, ids: model(ids, labels=ids).loss)
    assert (found.phase, found.tensor, found.samples) == ("parameter", "model.embed_tokens.weight", samples)
    assert "the row of token id 29." in found.hint


def test_no_sample_is_blamed_for_a_table_that_is_mostly_nan():
    model = nn.Embedding(10, 2)
    model.weight.data[2:] = torch.nan
    found = diagnose(model, torch.arange(4), lambda model, ids: model(ids).sum())
    assert (found.samples, "token" in found.hint) == (None, False)


def test_a_negative_standard_deviation_names_its_parameter():
    def loss_fn(model, x):
        try:
            return -D.Normal(model(x), model.std, validate_args=True).log_prob(x[:, :2]).mean()
        finally:
            model.calls = 1

    model = nn.Linear(6, 2)
    model.std = nn.Parameter(torch.tensor([0.5, -0.25]))
    found = diagnose(model, batch_with_blanks()[0], loss_fn)
    assert (found.op, found.tensor, found.cause, found.samples) == ("Normal", "std", "model", None)
    assert "D.Normal(" in found.source
    assert "given -0.25 in 8 of 16 values of its scale" in found.hint
    assert "standard deviation" in found.hint


@pytest.mark.parametrize(
    ("use", "value", "op", "advice"),
    [
        (lambda p: D.Normal(0, p, validate_args=True).entropy(), 0, "Normal", "greater than 0"),
        (lambda p: D.Bernoulli(p, validate_args=True).entropy(), 2, "Bernoulli", "logits="),
        (lambda p: D.Beta(2, 2, validate_args=True).log_prob(p), 2, "Beta", "support"),
        (lambda p: D.Dirichlet(torch.ones(2), validate_args=True).log_prob(p), 2, "Dirichlet", "a sum of 1"),
        (lambda p: F.binary_cross_entropy(p, p.round()), 2, "binary_cross_entropy", "with_logits"),
        (lambda p: F.binary_cross_entropy(p.sigmoid(), p), -1, "binary_cross_entropy", "labels"),
        (lambda p: torch.multinomial(p, 1), 0, "multinomial", "row is zero"),
        (lambda p: torch.multinomial(p, 1), -1, "multinomial", "softmax"),
        (lambda p: torch.normal(p, p), -1, "normal", "softplus"),
        (torch.bernoulli, 2, "bernoulli", "between 0 and 1"),
    ],
)
def test_a_finite_value_that_is_rejected_is_explained(use, value, op, advice):
    def loss_fn(model, p):
        return (model(p).sum() * use(p)).sum()

    p = torch.full((6, 2), 0.5)
    assert diagnose(nn.Linear(2, 1), p, loss_fn) is None
    p[4] = value
    found = diagnose(nn.Linear(2, 1), p, loss_fn)
    assert (found.op, found.samples, found.filename) == (op, [4], __file__)
    assert advice in found.hint


def test_a_nan_never_reaches_a_kernel_that_asserts():
    class Kernels(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.aten.binary_cross_entropy.default:
                given.append(bool(args[0].isnan().any()))
            return op(*args, **(kwargs or {}))

    def loss_fn(model, x):
        return F.binary_cross_entropy(model(x / x.std(1, keepdim=True)).sigmoid(), torch.ones(len(x), 1))

    given = []
    with Kernels():
        found = diagnose(nn.Linear(6, 1), batch_with_blanks(3)[0], loss_fn)
    assert (found.op, found.samples, set(given)) == ("div", [3], {False})


def raw(tensor):
    return np.ctypeslib.as_array((ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr())).reshape(-1, 6)


def raw_kernel(allocate):
    def normalise(x):
        out = allocate(x)
        with np.errstate(all="ignore"):
            raw(out)[...] = raw(x) / raw(x).std(1, keepdims=True)
        return out

    return normalise


def on_a_thread(x):
    out = []
    worker = threading.Thread(target=lambda: out.append(x / x.std(1, keepdim=True)))
    worker.start()
    worker.join()
    return out[0]


@pytest.fixture(params=[False, True], ids=["any memory", "memory that holds NaN"])
def new_memory(request):
    torch.use_deterministic_algorithms(request.param, warn_only=True)
    yield request.param
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("normalise", [raw_kernel(torch.empty_like), raw_kernel(torch.zeros_like), on_a_thread])
def test_a_nan_from_code_that_cannot_be_traced_is_called_unknown(normalise, new_memory):
    model = nn.Sequential(nn.Linear(6, 6, bias=False), nn.Linear(6, 1))
    found = diagnose(model, batch_with_blanks(3)[0], lambda m, x: m[1](normalise(m[0](x))).sum())
    assert (found.phase, found.op, found.lineno, found.samples) == ("forward", None, None, [3])
    assert "The operation is unknown" in found.hint


def test_a_nan_that_such_code_may_have_passed_on_is_mentioned():
    batch = {"x": batch_with_blanks()[0]}
    batch["x"][5, 0] = torch.nan
    found = diagnose(nn.Linear(6, 1), batch, lambda model, b: model(raw_kernel(torch.empty_like)(b["x"])).sum())
    assert (found.op, found.samples) == (None, [5])
    assert "allocated at test_advice.py" in found.hint
    assert "from the batch's entry x" in found.hint


@pytest.mark.parametrize("new_memory", [True], indirect=True)
def test_memory_that_was_never_written_is_still_blamed(new_memory):
    def loss_fn(model, x):
        out = torch.empty_like(x)
        out[1:] = x[1:]
        return model(out).sum()

    found = diagnose(nn.Linear(6, 1), batch_with_blanks()[0], loss_fn)
    assert (found.op, "never written" in found.hint) == ("empty_like", True)


def test_a_nan_in_a_long_list_of_numbers_names_its_place():
    batch = {"x": torch.ones(40, 2), "weights": [[1.0] * 30 for _ in range(40)], "ids": [list(range(9))] * 40}
    batch["weights"][33][7] = float("nan")
    found = diagnose(nn.Linear(2, 30), batch, lambda model, b: (model(b["x"]) * torch.tensor(b["weights"])).sum())
    assert (found.path, found.samples) == ("weights.33.7", [33])
