import copy
import pickle

import pytest
import torch
from torch import nn

from surefoot import GradientCheckError, Trainer
from surefoot.callbacks import CheckGradients, add_to_loss
from tests.gradients.correct import labelled, mlp
from tests.gradients.planted import tampering


def run(*callbacks, layers=()):
    torch.manual_seed(0)
    model, data = mlp(nn.BatchNorm1d(16), nn.Dropout(), *layers), [labelled(8, 6) for _ in range(3)]
    optimizer = torch.optim.Adam(model.parameters())
    trainer = Trainer(model, optimizer, nn.CrossEntropyLoss(), callbacks=callbacks, progress=False)
    history = trainer.fit(data, data, epochs=2)
    trainer.test(data)
    return model, history


@pytest.mark.parametrize(
    ("modes", "checked"),
    [
        ((), ["train", "validation", "train", "validation", "test"]),
        ("test", ["test"]),
        (["train", "test"], ["train", "train", "test"]),
    ],
)
def test_it_checks_at_the_end_of_each_chosen_phase(modes, checked):
    callback = CheckGradients(modes)
    run(callback)
    assert [(mode, report.ok) for mode, report in callback.reports] == [(mode, True) for mode in checked]


def test_a_checked_run_equals_an_unchecked_one():
    (checked, checked_history), (plain, plain_history) = run(CheckGradients()), run()
    torch.testing.assert_close(checked.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert checked_history == plain_history


def test_a_failure_is_logged_and_the_run_goes_on(caplog):
    _, history = run(CheckGradients("validation", only="0.weight"), layers=[tampering(torch.neg)])
    assert len(history) == 2
    assert caplog.text.count("has the wrong sign") == 2


def test_error_on_failure_ends_the_run_and_keeps_the_report():
    callback = CheckGradients(error_on_failure=True)
    with pytest.raises(GradientCheckError, match="end of the train phase") as caught:
        run(callback, layers=[tampering(torch.neg)])
    assert callback.reports == [("train", caught.value.report)]


def test_what_callbacks_add_to_the_loss_is_checked_too():
    callback = CheckGradients("test")
    run(add_to_loss(lambda state: state.model[0].weight.detach().square().sum()), callback)
    assert {failure.name for failure in callback.reports[0][1].failures} == {"0.weight"}


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda callback: pickle.loads(pickle.dumps(callback))])
def test_it_can_be_copied_and_serialised_after_a_run(duplicate):
    callback = CheckGradients("test", step_size=1e-5, error_on_failure=True)
    run(callback)
    twin = duplicate(callback)
    assert vars(twin) == vars(callback)
    run(twin)
    assert (len(twin.reports), len(callback.reports)) == (2, 1)


@pytest.mark.parametrize("options", [{"modes": "valid"}, {"step_size": -1}, {"method": "fast"}])
def test_bad_options_are_refused_at_construction(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        CheckGradients(**options)
