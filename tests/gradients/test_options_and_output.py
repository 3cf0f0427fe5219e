import pickle
import time

import pytest
import torch
from torch import nn

from surefoot import GradientCheckError, check_gradients
from tests.gradients.correct import classify, labelled, mlp, rescaled
from tests.gradients.planted import BUGS, around, with_backward


def doubled():
    return around(BUGS["doubled"].layer())


def test_the_entry_method_takes_four_passes_for_each_entry():
    small, large = (check_gradients(nn.Linear(n, 3), labelled(8, n), classify, method="entries") for n in (2, 12))
    assert large.forward_passes - small.forward_passes == 4 * 30
    assert len(large.tensors[0].passed) == 36


def test_the_given_step_goes_into_the_fourth_order_formula():
    visited = []

    def loss_fn(_, x):
        visited.append(x.item())
        return x.square()

    x = torch.tensor(1.0, requires_grad=True)
    report = check_gradients(nn.Module(), x, loss_fn, method="entries", step_size=0.25)
    assert visited[-5:] == [1.25, 0.75, 1.5, 0.5, 1.0]  # the last pass is that of the scaled loss
    assert (report.tensors[0].step_size, report.tensors[0].passed[0].numerical) == (0.25, 2.0)


@pytest.mark.parametrize("step_size", [0, 1e-9, 1e-2, 1.0])
def test_a_poor_step_gives_neither_a_false_alarm_nor_a_false_pass(step_size):
    assert check_gradients(*rescaled(1, 0), step_size=step_size).verdict == "ok"
    assert check_gradients(*doubled(), step_size=step_size).verdict == "failed"


def test_only_chooses_tensors_by_pattern():
    report = check_gradients(*doubled(), only=["3.*"])
    assert report.ok
    assert [tensor.name for tensor in report.tensors] == ["3.weight", "3.bias"]


@pytest.mark.parametrize(("build", "verdict"), [(doubled, "failed"), (lambda: rescaled(1, 1e20), "inconclusive")])
def test_error_on_failure_raises_an_assertion_error_with_the_report(build, verdict):
    with pytest.raises(AssertionError, match=f"Gradient check {verdict}") as caught:
        check_gradients(*build(), error_on_failure=True)
    assert isinstance(caught.value, GradientCheckError)
    assert not caught.value.report
    assert pickle.loads(pickle.dumps(caught.value.report)) == caught.value.report


def test_a_pass_is_silent_and_a_failure_is_logged(capsys, caplog):
    assert check_gradients(*rescaled(1, 0), error_on_failure=True)
    assert capsys.readouterr() == ("", "")
    assert not caplog.text
    check_gradients(*doubled())
    for phrase in (
        "2 of 4 tensors wrong",
        "Tampered.backward, called by module 2",
        "twice too large",
        "50.00%",
    ):
        assert phrase in caplog.text


def test_verbose_prints_every_tensor_and_entry(capsys):
    check_gradients(nn.Linear(2, 3), labelled(8, 2), classify, method="entries", verbose=True)
    printed = capsys.readouterr().out
    for phrase in ("Gradient check passed", "weight[2, 1]", "bias[0]", "analytical", "tolerance"):
        assert phrase in printed


def test_names_stay_text():
    name = "[red]\x1b[2J"
    batch = {name: torch.ones(2, requires_grad=True)}
    wrong = with_backward("Wrong", torch.sin, lambda x, grad: grad)
    text = str(check_gradients(wrong, batch, lambda model, batch: model(batch[name]).sum()))
    assert "batch.[red]\\x1b[2J" in text
    assert "\x1b" not in text


def test_a_long_check_shows_a_bar_on_a_terminal(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert check_gradients(nn.Linear(2, 3), labelled(8, 2), classify)
    assert not capsys.readouterr().err

    def slow(model, batch):
        time.sleep(0.13)
        return classify(model, batch)

    assert check_gradients(nn.Linear(2, 3), labelled(8, 2), slow)
    assert "forward passes" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"method": "fast"}, ValueError, "method must be"),
        ({"step_size": -1}, ValueError, "step_size must be positive"),
        ({"step_size": torch.nan}, ValueError, "step_size must be positive"),
        ({"step_size": "1e-3"}, TypeError, "step_size must be a number"),
        ({"only": "head.*"}, ValueError, "matches no tensor"),
        ({"only": []}, ValueError, "matches no tensor"),
        ({"only": [0]}, TypeError, "only must be a string"),
        ({"model": torch.sin}, TypeError, "must be a torch.nn.Module"),
        ({"model": nn.LazyLinear(3)}, ValueError, "has no values yet"),
        ({"model": mlp().requires_grad_(False)}, ValueError, "Nothing to check"),
        ({"loss_fn": lambda model, batch: 1.0}, TypeError, "returned float"),
        ({"loss_fn": lambda model, batch: model(batch[0])}, ValueError, r"shape \(8, 3\)"),
    ],
)
def test_bad_input_is_refused_with_its_cause(changes, error, message):
    with pytest.raises(error, match=message):
        check_gradients(**{"model": mlp(), "batch": labelled(8, 6), "loss_fn": classify, **changes})
