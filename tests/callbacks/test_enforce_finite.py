import math

import pytest
import torch
from torch import nn

from surefoot import NonFiniteError
from surefoot.callbacks import EnforceFinite, add_to_loss, on_forward, on_sample
from tests.trainer.runs import assert_same_model, batches, fitted, make

bad_gradient = add_to_loss(lambda state: (state.y_pred * 0).sqrt().sum())


def test_bad_input_is_raised_with_its_place_and_the_workspace():
    trainer = make(EnforceFinite())
    with pytest.raises(NonFiniteError, match=r"In training batch 2 of epoch 0: x is nan at index \[2, 1\]") as raised:
        trainer.fit(batches(bad=[2]))
    rows = {line.split()[0]: line for line in str(raised.value).splitlines()[2:]}
    assert rows["x"].endswith("1 NaN")
    assert rows["0.weight"].endswith("finite")
    assert_same_model(trainer, fitted(batches()[:2]))


@pytest.mark.parametrize("guard", [True, False])
@pytest.mark.parametrize(
    ("check", "others", "bad", "path"),
    [
        (EnforceFinite("y_pred"), [], [0], "y_pred"),
        (EnforceFinite("loss"), [add_to_loss(lambda state: math.inf)], [], "loss"),
        (EnforceFinite(modules=["1", "4"]), [], [0], "1.output"),
        (EnforceFinite(modules=["0"]), [bad_gradient], [], "0.output.grad"),
        (
            EnforceFinite(modules=["0"]),
            [add_to_loss(lambda s: (s.model[0].bias * 0).sqrt().sum())],
            [],
            "0.bias.grad",
        ),
    ],
)
def test_the_chosen_value_is_named_before_any_update(check, others, bad, path, guard):
    trainer = make(check, *others, guard=guard)
    with pytest.raises(NonFiniteError) as raised:
        trainer.fit(batches(bad=bad))
    assert raised.value.path == path
    assert all(map(torch.equal, trainer.state.model.parameters(), make().state.model.parameters()))


def test_validation_and_keys_of_your_own_are_checked():
    with pytest.raises(NonFiniteError, match="In test batch 1"):
        make(EnforceFinite("loss")).test(batches(bad=[1]))
    with pytest.raises(NonFiniteError, match=r"mine\.kl is inf"):
        fitted(batches(), on_forward(lambda state: state.update(mine={"kl": math.inf})), EnforceFinite("mine"))


def test_a_healthy_run_with_in_place_layers_is_unchanged_and_keeps_no_hooks():
    in_place = on_sample(lambda state: setattr(state.model[2], "inplace", True))
    trainer = fitted(batches(), in_place, EnforceFinite("x", "model", "optimizer", modules=["", "1", "2"]))
    assert_same_model(trainer, fitted(batches()))
    assert trainer.state.model(torch.full((2, 4), math.nan)).isnan().all()


def test_gradients_can_be_left_out():
    trainer = fitted(batches(1), EnforceFinite(modules=["0"], gradients=False), bad_gradient, guard=False)
    assert trainer.state.model[0].weight.isnan().all()


def test_what_does_not_exist_is_refused():
    with pytest.raises(ValueError, match="no module 'head' in the model, which has: '', '0'"):
        make(EnforceFinite(modules=["head"]))
    with pytest.raises(ValueError, match="no module ReLU"):
        make(EnforceFinite(modules=[nn.ReLU()]))
    with pytest.raises(ValueError, match="no 'los' in the state"):
        fitted(batches(1), EnforceFinite("los"))
