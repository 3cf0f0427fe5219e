"""A script that ends over a NaN is told the line and the row. One that ends for another reason is told nothing."""

import gc
import math
import sys
import textwrap
from pathlib import Path

import pytest
import torch

import surefoot
from surefoot._replay.replays import Replays

# Row 21 is constant, and so is NaN in step 2, or in the last step if there are 24 rows. Every label 0 is missing.
SCRIPT = """
import contextlib, math, sys
import numpy as np, torch, surefoot
from scipy.optimize import linear_sum_assignment
from torch import nn

def is_usable(value):
    return math.isfinite(value)

def give_up():
    sys.exit(2)

def check_boxes(boxes):
    assert (boxes[:, 2:] + 100 >= boxes[:, :2]).all()

class Head(nn.Module):
    def forward(self, output, labels):
        {head}
        return output

def main():
    torch.manual_seed(0)
    rows, labels = torch.randn({rows}, 4), torch.rand({rows}, 4)
    rows[21], labels[:, 0] = {value}, math.nan
    model, head, table = nn.Linear(4, 4), Head(), torch.ones(1000)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(rows, labels), 8)
    upper, best = torch.tensor(math.inf), math.inf
    with {context} as guard:
        for epoch in range({epochs}):
            for step, (x, y) in enumerate({loader}):
                {before}
                output = head(model(x / x.std(1, keepdim=True)), y)
                known, scores = ~y.isnan(), output.masked_fill(y.isnan(), -math.inf)
                errors = output - y
                terms = {{"l1": errors[known].abs().mean(), "size": output.square().mean()}}
                loss = sum(term for term in terms.values())
                {check}
                optimizer.zero_grad()
                loss.backward()
                {after_backward}
                optimizer.step()
                {after_update}
            {after_epoch}
        {after_training}

main()
"""
GUARD = "surefoot.Guard(model, optimizer, on_fault='skip')"
ENTRIES = {
    "auto": {"context": "contextlib.nullcontext(surefoot.auto())"},
    "with auto": {"context": "surefoot.auto()"},
    "with guard": {"context": GUARD},
    "watch": {"context": GUARD, "loader": "guard.watch(loader)"},
}
EVALUATION = "model.eval()\nwith torch.no_grad():\n    [model(rows[:4]) for _ in range(40)]\nmodel.train()"


@pytest.fixture
def run(auto):
    """Runs the script with some of its lines given, and returns its error and its incidents."""

    def run(entry="with auto", **lines):
        parts = dict.fromkeys(["head", "before", "check", "after_backward", "after_update"], "pass")
        parts |= {"after_epoch": "pass", "after_training": "pass", "rows": "32", "value": "0", "epochs": "1"}
        parts |= {"loader": "loader", **ENTRIES[entry], **lines}
        indents = {line.strip(" {}"): line[: line.index("{")] for line in SCRIPT.splitlines() if "{" in line}
        source = SCRIPT.format(**{k: textwrap.indent(text, indents.get(k, "")).lstrip() for k, text in parts.items()})
        Path("train.py").write_text(source)
        try:
            exec(compile(source, str(Path("train.py").resolve()), "exec"), {"__name__": "__main__"})
            ending = None
        except (Exception, SystemExit) as error:
            if entry == "auto" and isinstance(error, Exception):
                auto().explain(error)  # as `sys.excepthook` would
            ending = type(error), getattr(error, "code", None), hasattr(error, "surefoot_incident")
        if entry == "auto":
            auto().close()
        gc.collect()
        return ending, surefoot.load_incidents("incidents") if any(Path("incidents").glob("step*")) else []

    return run


@pytest.fixture
def replays(monkeypatch):
    made, run = [], Replays.run
    monkeypatch.setattr(Replays, "run", lambda *args, **kwargs: (made.append(1), run(*args, **kwargs))[1])
    return made


def assert_explained(incidents, words):
    assert [(each.kind, each.action, each.step) for each in incidents] == [("fault", "stop", 2)]
    assert words in incidents[0].message
    assert (incidents[0].diagnosis.op, incidents[0].diagnosis.dataset_indices) == ("div", [21])
    assert "x / x.std" in incidents[0].diagnosis.source


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize(
    ("leave", "ending"),
    [
        ("sys.exit(1)", (SystemExit, 1)),
        ("raise SystemExit(4)", (SystemExit, 4)),
        ("raise RuntimeError('diverged')", (RuntimeError, None)),
        ("break", None),
        ("return", None),
    ],
)
def test_each_way_out_on_a_nan_loss_is_explained(run, entry, leave, ending):
    ended, incidents = run(entry, check=f"if not math.isfinite(loss.item()):\n    {leave}")
    assert (ended and ended[:2]) == ending
    assert_explained(incidents, "loss is NaN")


@pytest.mark.parametrize(
    "lines",
    [
        {"check": "if torch.isnan(loss): exit()"},
        {"check": "if loss != loss: give_up()"},
        {"check": "assert loss < 100"},
        {"head": "if output.isnan().any(): sys.exit(1)"},
        {"check": "if not is_usable(loss.item()): sys.exit('failed')"},
        {"check": "is_bad = loss.isnan()\nif is_bad.item():\n    if step > 0:\n        sys.exit(1)"},
        {"check": "if not all(each.isfinite() for each in terms.values()): sys.exit(1)"},
        {
            "check": "scaled = {name: term * 2 for name, term in terms.items()}\nvalue = sum(scaled.values()).item()\n"
            "if not math.isfinite(value):\n    print(scaled)\n    sys.exit(1)"
        },
        {"check": "try:\n    int(loss.item())\nexcept ValueError:\n    sys.exit(1)"},
        {"check": "if loss.isnan(): break", "after_training": EVALUATION},
        {"check": "if loss.isnan(): break", "after_training": "sys.exit(1)"},
        {"after_backward": "if loss.isnan(): sys.exit(1)"},
        {"after_backward": "if loss.isnan(): break"},
        {"after_backward": "if not model.weight.grad.isfinite().all(): raise RuntimeError('bad gradient')"},
    ],
    ids=lambda lines: " ".join(lines.values()),
)
def test_each_test_of_the_loss_is_understood(run, lines, monkeypatch):
    monkeypatch.setattr("sys.stdin", None)  # `exit` closes it
    assert_explained(run(context="surefoot.auto(drop_samples=False)", **lines)[1], "because")


@pytest.mark.parametrize("leave", ["sys.exit(1)", "break"])
def test_an_exit_after_a_skipped_step_adds_only_the_stop(run, leave):
    _, incidents = run("with guard", after_update=f"if loss.isnan(): {leave}")
    assert [(each.action, each.step, bool(each.diagnosis)) for each in incidents] == [
        ("skip", 2, True),
        ("stop", 2, False),
    ]


def test_an_exit_that_only_a_replay_reaches_does_not_end_the_run():
    def loss_fn(model, x):
        if guard.replaying:
            sys.exit(1)
        return model(x).mean()

    model = torch.nn.Linear(4, 1)
    guard = surefoot.Guard(model, torch.optim.SGD(model.parameters()), on_fault="skip", drop_samples=True)
    for x in (torch.ones(4, 4), torch.ones(4, 4).index_fill(0, torch.tensor(1), math.nan), torch.ones(4, 4)):
        guard.step(x, loss_fn)
    assert (guard.counts["steps"], guard.counts["skips"]) == (3, 1)


def test_a_loss_function_that_exits_is_replayed():
    def loss_fn(model, x):
        loss = model(x.log()).mean()
        if not math.isfinite(loss.item()):
            sys.exit(7)
        return loss

    model, x = torch.nn.Linear(4, 1), torch.ones(8, 4)
    x[5] = -1
    with surefoot.Guard(model, torch.optim.SGD(model.parameters())) as guard, pytest.raises(SystemExit, match="7"):
        guard.step(x, loss_fn)
    assert [(each.action, each.diagnosis.op, each.diagnosis.samples) for each in guard.incidents] == [
        ("stop", "log", [5])
    ]


def test_without_replays_the_stop_is_still_recorded(run):
    _, incidents = run(context="surefoot.auto(replays=0)", check="if loss.isnan(): sys.exit(1)")
    assert [(each.action, each.diagnosis) for each in incidents] == [("stop", None)]


@pytest.mark.parametrize("place", ["check", "head"])
@pytest.mark.parametrize(
    ("line", "kind"),
    [
        ("int(output.sum().item())", ValueError),
        ("torch.ones(1000)[output.abs().long()]", IndexError),
        ("bins = output.abs().long()\nnn.functional.embedding(bins, torch.ones(99, 2))", IndexError),
        ("cost = output.detach().numpy()\nlinear_sum_assignment(cost)", ValueError),
        ("check_boxes(output * 2)", AssertionError),
        ("torch.linalg.cholesky(output.T @ output + torch.eye(4))", RuntimeError),
        ("torch.linalg.svdvals(output)", RuntimeError),
        ("from sklearn.metrics import r2_score\nr2_score(np.ones((8, 4)), output.detach().numpy())", ValueError),
    ],
)
def test_a_crash_because_of_a_nan_is_explained(run, place, line, kind):
    (raised, _, has_incident), incidents = run(**{place: line})
    assert issubclass(raised, kind)
    assert has_incident
    assert_explained(incidents, f"raised {raised.__name__}")


@pytest.mark.parametrize("move", ["", "x = x.clone()\n"])
def test_a_check_of_the_batch_gets_the_row(run, move):
    _, (incident,) = run(value="math.nan", before=f"{move}assert not x.isnan().any()")
    assert "because x holds NaN" in incident.message
    assert (incident.action, incident.diagnosis.dataset_indices, incident.diagnosis.op) == ("stop", [21], None)


@pytest.mark.parametrize("entry", ["auto", "with guard"])
@pytest.mark.parametrize(
    "lines",
    [
        {"check": "loss.backward()"},
        {"check": "errors @ errors"},
        {"head": "(output - labels).view(5, 5)"},
        {"head": "assert labels.shape[1] == 3"},
        {"check": "terms['inf']"},
        {"check": "errors.clamp(max=np.Infinite)"},
        {"check": "errors.nan()"},
        {"check": "raise torch.OutOfMemoryError(f'{errors}')"},
        {"check": "assert errors[known].abs().max() < 0"},
        {"check": "assert scores.max() > 100"},
        {"check": "assert scores.isfinite().all()"},
        {"check": "if y.isnan().any():\n    if step == 0:\n        raise ValueError('no')"},
        {"check": "if upper.max().item() > 0: int(best)"},
        {"check": "errors.flatten()[torch.tensor([99])]"},
        {"check": "torch.linalg.cholesky(-errors[known].square().diag())"},
        {"check": "if loss.item() < best: sys.exit(0)"},
        {"check": "if step == 1: sys.exit(1)"},
        {"check": "if loss.isnan() or step == 1: break"},
        {"check": "if loss.isnan(): sys.exit(1)", "after_training": "sys.exit()"},
    ],
    ids=lambda lines: " ".join(lines.values()),
)
def test_another_ending_is_not_blamed_on_a_harmless_value(run, entry, lines):
    ending, incidents = run(entry, value="torch.arange(4.0)", **lines)
    assert (incidents, ending is not None and ending[2]) == ([], False)


@pytest.mark.parametrize("leave", ["if step == 1: sys.exit(1)", "if loss.item() < best: sys.exit()", "errors @ errors"])
def test_a_healthy_exit_costs_no_replay(run, replays, leave):
    ending, _ = run(value="torch.arange(4.0)", check=f"if loss.isnan(): break\n{leave}")
    assert (ending is not None, replays) == (True, [])


@pytest.mark.parametrize(
    "lines",
    [
        {"check": "if loss.isnan(): continue"},
        {"check": "if loss.isnan(): continue", "after_training": "sys.exit(1)"},
        {"check": "if loss.isnan(): continue", "after_epoch": "if math.isnan(best): break"},
        {"check": "if step == 2: break\nif step % 100 == 0 and loss.isnan(): break"},
        {"check": "if step == 2: terms['typo']\nif loss.isnan(): break"},
        {"check": "if loss.isnan(): break", "epochs": "2", "after_epoch": f"rows[21] = rows[0]\n{EVALUATION}"},
        {"rows": "22", "check": "if loss.isnan(): continue", "after_training": EVALUATION},
    ],
    ids=lambda lines: " ".join(lines.values()),
)
def test_a_loop_that_goes_past_its_nan_loss_has_not_stopped(run, lines):
    assert run("auto", **{"rows": "24"} | lines)[1] == []
