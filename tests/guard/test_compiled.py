import gc
import sys

import pytest
import torch
from torch._dynamo.utils import counters

from surefoot._compat.compiler import eagerly
from tests.guard.rigs import Rig, line_of, make_batches, without


class Compiler:
    """A backend that counts its graphs, and how often they run."""

    def __init__(self):
        torch.compiler.reset()
        counters.clear()
        self.graphs = self.runs = 0

    def __call__(self, graph, inputs):
        self.graphs += 1

        def run(*args):
            self.runs += 1
            return graph(*args)

        return run

    def wrap(self, model):
        return torch.compile(model, backend=self, fullgraph=True)


@pytest.mark.parametrize("policy", ["skip", "rollback"])
def test_the_guard_adds_no_graph_break_or_recompilation(policy):
    compiler = Compiler()
    Rig(wrap=compiler.wrap).guarded(on_fault=policy, snapshot_every=2).train(make_batches(8))
    assert (compiler.graphs, compiler.runs, dict(counters["graph_break"])) == (1, 8, {})


def test_a_fault_is_explained_and_the_model_still_runs_compiled():
    faults = {2: "backward"}
    batches = make_batches(6, faults)
    expected = Rig(wrap=Compiler().wrap).train(without(batches, faults)).state()
    compiler = Compiler()
    rig = Rig(wrap=compiler.wrap).guarded().train(batches)
    assert rig.guard.incidents[0].diagnosis.lineno == line_of("backward culprit")
    assert (compiler.graphs, compiler.runs) == (1, 6)
    assert rig.state() == expected


@pytest.mark.filterwarnings("ignore")
def test_a_compiled_optimizer_step_is_guarded():
    def compiled(parameters):
        optimizer = torch.optim.SGD(parameters, lr=0.1, momentum=0.9)
        optimizer.step = torch.compile(optimizer.step, backend="eager")
        return optimizer

    torch.compiler.reset()
    faults = {2: "input"}
    batches = make_batches(5, faults)
    expected = Rig(compiled, None).train(without(batches, faults)).state()
    assert Rig(compiled, None).guarded().train(batches).state() == expected


def test_asking_whether_dynamo_is_on_keeps_reference_counts():
    function = eagerly(int)
    gc.collect()
    before = sys.getrefcount(None)
    assert sum(function("1") for _ in range(1000)) == 1000
    assert sys.getrefcount(None) > before - 100
