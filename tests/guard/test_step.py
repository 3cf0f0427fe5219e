"""`guard.step`, and every entry point on the catalogue of faults."""

import runpy
from pathlib import Path

import pytest
import torch
from torch import optim

from surefoot import Guard, TrainingDiverged, all_finite
from tests.cases.loading import skip_unless_it_runs_here
from tests.devices import DEVICE, built_on
from tests.guard.rigs import FAULTS, Rig, loss_fn, make_batches, plain, without

CASES = sorted((Path(__file__).parents[1] / "cases").glob("*/[!_]*.py"))


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("scale", [None, 1.0])
def test_step_is_the_plain_step_without_the_bad_batch(fault, scale):
    batches = make_batches(3, {1: fault})
    bare = Rig(scale=scale, clip="norm")
    for batch in without(batches, [1]):
        bare.scaler.scale(loss_fn(bare.model, batch)).backward()
        bare.update()
    expected = bare.state()

    rig = Rig(scale=scale).guarded()
    skipped = []
    for batch in batches:
        assert not rig.guard.step(batch, loss_fn, max_grad_norm=0.5).requires_grad
        skipped.append(rig.guard.skipped)
    assert (rig.state(), skipped) == (expected, [False, True, False])
    assert rig.guard.incidents[0].diagnosis.samples == [2]


def test_step_gives_lbfgs_its_closure():
    def rig():
        return Rig(lambda parameters: optim.LBFGS(parameters, max_iter=3), None)

    (batch,), bare = make_batches(1), rig()

    def closure():
        bare.optimizer.zero_grad()
        (loss := loss_fn(bare.model, batch)).backward()
        return loss

    bare.optimizer.step(closure)
    expected, guarded = bare.state(), rig().guarded()
    guarded.guard.step(batch, loss_fn)
    assert guarded.state() == expected


def test_a_loss_function_that_forgets_to_reduce_is_told_so():
    with pytest.raises(TypeError, match=r"one element, not shape \[8, 6\]"):
        Rig().guarded().guard.step(make_batches(1)[0], lambda model, batch: batch["x"])


def run_case(path, entry):
    case = runpy.run_path(str(path))
    model, optimizer, batch, loss_fn = case["build"]()
    was_finite, before = all_finite([model, optimizer]), plain([model.state_dict(), optimizer.state_dict()])
    # To the guard, an infinity in a trained parameter is a fault even if the step is healthy.
    without_harm = [] if all_finite([p for p in model.parameters() if p.requires_grad]) else ["parameter"]
    guard = Guard(model, optimizer, directory=None, replays=1)
    try:
        if entry == "step":
            guard.step(batch, loss_fn)
        else:
            with guard:
                for item in guard.watch([batch]):
                    optimizer.zero_grad()
                    loss_fn(model, item).backward()
                    optimizer.step()
    except TrainingDiverged:
        assert not was_finite or plain([model.state_dict(), optimizer.state_dict()]) == before
    except (RuntimeError, ValueError, ArithmeticError, AssertionError) as error:  # the step itself refuses the NaN
        assert guard.incidents == [error.surefoot_incident]  # noqa: PT017
    guard.close()
    phases = [incident.diagnosis.phase for incident in guard.incidents]
    assert phases == ([case["EXPECTED"]["phase"]] if case["EXPECTED"] else without_harm), path.name
    torch.compiler.reset()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("entry", ["watch", "step"])
class TestCases:
    @pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
    def test_the_projects(self, path, entry):
        skip_unless_it_runs_here(path)
        with built_on(DEVICE):
            run_case(path, entry)

    def test_the_samples(self, shared, entry):
        for path in sorted(shared.glob("cases/*/*.py")):
            run_case(path, entry)
