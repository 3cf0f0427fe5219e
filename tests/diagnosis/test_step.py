import threading

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter

from surefoot import check_gradients, diagnose
from surefoot._diagnosis import diagnose_step, find_samples
from surefoot._replay import RecordedStep, Replayer
from surefoot._state.components import TrainingComponents
from surefoot._state.rng import RNGState
from tests.diagnosis.steps import Counted, batch_with_blanks, once, small_model, standardised_loss


def test_without_a_repeat_the_step_runs_once():
    loss_fn = Counted(standardised_loss)
    found = once(small_model(), batch_with_blanks(2, 5), loss_fn)
    assert (found.samples, found.batch_size, found.reproduced, loss_fn.calls) == ([2, 5], 8, True, 1)


@pytest.mark.parametrize(("same_inputs", "cause"), [(True, "transient"), (False, None)])
def test_the_hardware_is_suspected_only_if_the_inputs_were_the_same(same_inputs, cause):
    batches = [batch_with_blanks(2), batch_with_blanks()]
    step = RecordedStep(None, lambda m, _: standardised_loss(m, batches.pop(0)), RNGState.capture())
    model = small_model()
    replayer = Replayer(TrainingComponents(model, torch.optim.SGD(model.parameters())))
    found = diagnose_step(replayer.alone({0: step}, update_lands=False), 0, repeat=bool, same_inputs=same_inputs)
    assert (found.reproduced, found.cause, "hardware" in found.hint) == (False, cause, same_inputs)


def test_other_modules_are_left_unchanged():
    teacher = small_model()

    def loss_fn(model, batch):
        teacher.last = teacher(batch[0])
        return standardised_loss(model, batch) + teacher.last.sum()

    assert once(small_model(), batch_with_blanks(), loss_fn, other_modules=[teacher]) is None
    assert not hasattr(teacher, "last")
    assert (teacher[1].num_batches_tracked, teacher[0].weight.grad) == (0, None)


def test_it_runs_in_the_step_hook_of_a_compiled_update_over_bare_tensors():
    weight, found = torch.zeros(3, requires_grad=True), []
    optimizer = torch.optim.SGD([weight], lr=0.1)

    @torch.compiler.disable
    def hook(*_):
        found.append(once(nn.Module(), torch.ones(3), lambda _, x: (x * weight).sqrt().sum()))

    optimizer.register_step_pre_hook(hook)
    with torch.no_grad(), torch.autocast("cpu"):
        torch.compile(lambda: optimizer.step(), backend="eager")()
    assert ([each.op for each in found], weight.grad) == (["SqrtBackward0"], None)


@pytest.mark.parametrize(("blanks", "eps", "op"), [((), 1e-8, None), ((3,), 1e-8, "div"), ((), 0, "Adam.step")])
def test_an_unused_lazy_module_stays_lazy(blanks, eps, op, caplog):
    model = nn.ModuleDict({"unused": nn.LazyBatchNorm1d(), "used": small_model()})
    optimizers = [torch.optim.Adam(model.parameters(), eps=eps)]
    model["used"][3].weight.data.zero_()
    found = once(model, batch_with_blanks(*blanks), lambda m, b: standardised_loss(m["used"], b), optimizers=optimizers)
    assert (found and found.op) == op
    assert model["unused"].has_uninitialized_params()
    assert not caplog.text


def test_samples_are_found_for_any_test_of_a_batch():
    x, y = batch_with_blanks(size=16)
    x[[3, 12]] = 1e9
    assert find_samples(small_model(), {"x": x, "y": y}, lambda select: select({"x": x})["x"].max() > 1e3) == [3, 12]
    assert find_samples(small_model(), {"x": x, "y": y}, lambda part: True) is None


@pytest.mark.parametrize("first_tool", [diagnose, check_gradients])
def test_two_threads_at_once_leave_compilation_on(first_tool):
    first_in, second_in = threading.Event(), threading.Event()

    def run(tool, meanwhile):
        tool(nn.Linear(2, 1), torch.ones(2), lambda model, x: (meanwhile(), model(x).sum())[1])

    first = threading.Thread(target=run, args=[first_tool, lambda: (first_in.set(), second_in.wait(20))])
    first.start()
    first_in.wait(20)
    run(diagnose, lambda: (second_in.set(), first.join(20)))
    counter = CompileCounter()
    torch.compile(lambda x: x + 1, backend=counter)(torch.ones(1))
    assert counter.frame_count == 1
    assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()
