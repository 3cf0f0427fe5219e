import pytest
import torch
from torch import nn

from surefoot import diagnose
from tests.cases.loading import Case

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize(
    ("name", "seen", "fix"),
    [
        ("acos_out_of_range", "acos(1.0000999)", "[-1 + 1e-6, 1 - 1e-6]"),
        ("adam_second_moment_overflow", "1.25e+23", "Fix: clip the gradients"),
        ("adam_state_already_nan", "exp_avg was not finite", "earlier state"),
        ("all_labels_ignored", "all -100", "ignore_index"),
        ("angle_at_exactly_one", "In the derivative", "end of the domain"),
        ("autocast_input_overflow", "float16(1e+06)", "65504"),
        ("batchnorm_running_var_overflow", "batch_norm gave inf", "normalisation layers in float32"),
        ("batchnorm_stats_already_poisoned", "1 NaN among its 8", "reset_running_stats"),
        ("bce_by_hand_saturated", "log(0)", "with_logits"),
        ("compiled_weight_norm", "0 / 0", "a sum or a count"),
        ("ctc_target_too_long", "input_lengths [8] from 2 to 12", "zero_infinity"),
        ("custom_function_backward_overflow", "in SmoothRamp.backward", "Fix: clamp the exponent"),
        ("eigh_repeated_eigenvalues", "0 / 0", "gaps between eigenvalues"),
        ("entropy_of_masked_policy", "0 * -inf", "masked_fill"),
        ("focal_loss_pow_at_zero", "0 ** -0.5", "infinite gradient"),
        ("fp16_adam_eps_underflow", "eps=1e-08 underflowed", "bfloat16"),
        ("fp16_square_overflow", "395 ** 2", "float32"),
        ("gamma_of_negative_pixel", "(-0.01) ** 2.2", "fractional power"),
        ("half_gradient_overflow", "float16(", "loss scale"),
        ("label_is_a_masked_class", "8 -inf", "class that is masked"),
        ("log_determinant_of_singular", "-inf", "singular"),
        ("log_of_underflowed_probability", "log(0)", "log_softmax"),
        ("logsumexp_of_an_empty_row", "-inf - -inf", "Every term is -inf"),
        ("max_pool_of_all_padding", "3 -inf", "served as a mask"),
        ("negative_running_var", "running_var [4] from -1 to 1", "recompute the statistics"),
        ("nan_input_feature", "features arrived with 2 NaN", "when loading"),
        ("no_positive_anchors", "[0, 4] empty", "selection is empty"),
        ("normalize_in_half", "0 / 0", "zero in float16"),
        ("normalize_zero_vector", "0 / 0", "F.normalize"),
        ("sgd_step_overflows_half", "learning rate of 100", "lower the learning rate"),
        ("softmax_by_hand_on_an_empty_row", "-inf - -inf", "cancelled"),
        ("softmax_fully_masked_row", "17 -inf", "Every entry of a row"),
        ("sqrt_of_zero_distance", "/ 0", "epsilon under the root"),
        ("squashed_action_at_the_bound", "atanh(1)", "strictly between"),
        ("std_of_one_element", "input [1]", "correction=0"),
        ("two_nans_one_harmless", "sqrt(-1e-07)", "no square root"),
        ("vae_logvar_exp_overflow", "exp(243.7)", "Fix: clamp the exponent"),
        ("where_unsafe_branch", "exp(225)", "torch.where"),
    ],
)
def test_a_hint_gives_the_operands_and_the_fix(name, seen, fix):
    facts, advice = Case.named(name).diagnose().hint.splitlines()
    assert seen in facts
    assert fix in advice


def test_an_unknown_mechanism_gets_the_facts_alone():
    found = diagnose(nn.Linear(1, 1), torch.tensor([[2.0]]), lambda m, x: m(torch.special.ndtri(x)).sum())
    assert found.hint == "special_ndtri computed special_ndtri(2) = NaN in its one value."


def test_a_fault_in_a_library_has_both_lines():
    found = Case.named("hf_t5_autocast_ffn_overflow").diagnose()
    assert found.source == "return model(**batch).loss"
    assert found.library.filename.endswith("modeling_t5.py")
    assert "self.wo(" in found.library.source
    assert found.spread[0].location == found.library


def test_the_spread_runs_from_the_origin_to_the_loss():
    found = Case.named("normalize_zero_vector").diagnose()
    assert [(hop.op, hop.module, hop.bad, hop.total) for hop in found.spread] == [
        ("div", "", 8, 80),
        ("mul", "", 8, 80),
        ("addmm", "head", 3, 30),
        ("log_softmax", None, 3, 30),
        ("nll_loss", None, 1, 1),
    ]


@pytest.mark.pretrained
def test_distilgpt2_in_float16_is_ruined_by_adam_eps():
    from transformers import AutoModelForCausalLM

    try:
        model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype=torch.float16)
    except OSError as error:
        pytest.skip(f"cannot download the model: {error}")
    tokens = torch.tensor([[464, 3290, 318, 257], [40, 588, 262, 3797]])
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    found = diagnose(model, tokens, lambda model, ids: model(ids, labels=ids).loss, optimizer=optimizer)
    assert (found.phase, found.tensor, found.cause) == ("optimizer", "transformer.wte.weight", "model")
    assert "eps=1e-08 underflowed to 0 in float16" in found.hint
    assert not optimizer.state
