"""The recorder changes nothing else that a program does, stays bounded, and leaves nothing behind."""

import copy
import gc
import pickle
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.overrides import BaseTorchFunctionMode, has_torch_function
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.data import DataLoader

from surefoot._recording import recorder, tape
from tests.recording.loops import Notes, end_backward_pass, listening, record, replay

PROBE = torch.zeros(1)


def mode_is_on():
    return has_torch_function((PROBE,))


def patched():
    return nn.Module.__call__, torch.multinomial, torch.Tensor.backward, "multinomial" in vars(torch.Tensor)


def train_step(model, x):
    loss = model(x).sum()
    recording = recorder.capture(loss)
    loss.backward()
    end_backward_pass()
    return recording


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        p = self.linear(x).sigmoid()
        return F.binary_cross_entropy(p, p.detach().round()) + 0 * self.draw(p).sum()

    def draw(self, p):
        return p.multinomial(1)


class Attending(Net):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(4, 1)

    def draw(self, p):
        return torch.multinomial(p, 1) + self.attention(p, p, p)[0]


def test_collecting_the_last_listener_uninstalls_everything():
    before, first, second = patched(), Notes(), Notes()
    recorder.subscribe(first)
    recorder.subscribe(second).remove()
    assert mode_is_on()
    del first
    assert (patched(), mode_is_on()) == (before, False)


def test_a_listener_collected_on_another_thread_is_uninstalled_at_the_next_module_call():
    before, listeners = patched(), [Notes()]
    recorder.subscribe(listeners[0])
    thread = threading.Thread(target=listeners.clear)
    thread.start()
    thread.join()
    nn.Identity()(PROBE)
    assert (patched(), mode_is_on()) == (before, False)


def test_only_threads_that_train_are_recorded():
    model, found = nn.Linear(4, 1), []

    def work():
        found.append(train_step(model, torch.ones(4)))
        recorder.restart()
        found.append(train_step(model, torch.ones(4)))
        recorder.paused().__enter__()

    with listening() as notes:
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    assert (found[0], found[1].modules, notes.modules) == (None, [model], [model])


def test_the_mode_is_off_in_modules_hooks_loaders_and_clipping():
    seen = []
    model = nn.Linear(4, 1)
    model.register_forward_hook(lambda *_: seen.append(mode_is_on()))
    model.weight.register_hook(lambda _: seen.append(mode_is_on()))
    loader = DataLoader(range(3), collate_fn=lambda _: (seen.append(mode_is_on()), torch.ones(4))[1])
    clipping = []
    with listening():
        for x in loader:
            assert mode_is_on()
            train_step(model, x)
            between = mode_is_on()
            train_step(model, x)
            clipping.append((between, mode_is_on()))
            recorder.restart()
    assert set(seen) == {False}
    assert clipping == [(True, True), (True, False), (True, False)]


def report_mode(_):
    return mode_is_on()


def test_workers_record_nothing():
    with listening():
        assert list(DataLoader(range(2), num_workers=1, collate_fn=report_mode)) == [False, False]


def test_a_long_evaluation_turns_recording_off_until_the_next_step():
    model = nn.Linear(4, 1)
    with listening() as notes:
        with torch.no_grad():
            for _ in range(50):
                model(torch.randn(8, 4))
        assert (mode_is_on(), recorder.capture(None), len(notes.outputs)) == (False, None, 50)
        assert train_step(model, torch.randn(8, 4)).gap is None


def test_code_after_training_does_not_grow_the_recording(monkeypatch):
    monkeypatch.setattr("surefoot._recording.thread._MAX_CALLS", 50)
    total = torch.zeros(())
    with listening():
        for _ in range(500):
            total = total + 1
        assert (recorder.capture(total), recorder.capture(None)) == (None, None)


def test_an_ema_is_soon_left_out():
    model = nn.Linear(4, 1)
    average, is_recorded = torch.zeros(1, 4), []
    with listening():
        for _ in range(5):
            average.mul_(0.9).add_(model.weight.data, alpha=0.1)
            is_recorded.append(recorder.capture(None) is not None)
            recording = train_step(model, torch.randn(8, 4).exp())
            recorder.restart()
    assert (is_recorded, recording.gap) == ([True, True, True, False, False], None)


def test_other_modes_may_start_and_end_around_it():
    with BaseTorchFunctionMode(), torch.device("meta"):
        subscription = recorder.subscribe(notes := Notes())
        assert nn.Linear(2, 2)(torch.ones(2)).is_meta
    try:
        with BaseTorchFunctionMode(), torch.device("cpu"):
            value = nn.Linear(2, 2)(torch.ones(2)).sum()
        assert replay(recorder.capture(value)) == value
    finally:
        subscription.remove()
    assert (len(notes.modules), mode_is_on()) == (3, False)


def test_attention_keeps_its_fast_path():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    encoder, x = nn.TransformerEncoder(layer, 1).eval(), torch.randn(2, 3, 4)
    padding = torch.tensor([[False, False, True], [False] * 3])
    with torch.no_grad():
        expected = encoder(x, src_key_padding_mask=padding)
        with listening():
            assert torch.equal(encoder(x, src_key_padding_mask=padding), expected)
            assert torch.equal(encoder.forward(x, src_key_padding_mask=padding), expected)
    assert not expected[0, 2].any()  # only the fast path gives zeros for padding


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "convert",
    [
        lambda model, x: pickle.loads(pickle.dumps(copy.deepcopy(model))),
        lambda model, x: torch.jit.script(model),
        lambda model, x: torch.jit.trace(model, x),
        lambda model, x: torch.fx.symbolic_trace(model),
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: torch.export.export(model, (x,), strict=True).module(),
    ],
    ids=["pickle", "script", "trace", "fx", "export", "strict_export"],
)
def test_a_model_can_be_converted_meanwhile(convert):
    model, x = Attending(), torch.randn(8, 4)
    with listening():
        converted = convert(model, x)
        assert mode_is_on()
        assert converted(x) == model(x)
    assert converted(x) == model(x)


def compiled_model(model, optimizer, backend):
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    return lambda x: compiled(x * 2).backward()


def compiled_in_place(model, optimizer, backend):
    model.compile(backend=backend, fullgraph=True)
    return lambda x: model(x).backward()


def compiled_loss(model, optimizer, backend):
    loss = torch.compile(lambda x: model(x).square(), backend=backend, fullgraph=True)
    return lambda x: loss(x).backward()


def compiled_step(model, optimizer, backend):
    @torch.compile(backend=backend)
    def step(x):
        optimizer.zero_grad()
        model.linear(x).square().sum().backward()
        optimizer.step()

    return step


@pytest.mark.parametrize("build", [compiled_model, compiled_in_place, compiled_loss, compiled_step])
def test_compiled_code_keeps_its_graphs_and_results(build):
    def run(recorded_steps):
        torch.compiler.reset()
        torch.manual_seed(0)
        model, counter = Net(), CompileCounter()
        step = build(model, torch.optim.SGD(model.parameters(), lr=0.1), counter)
        for index in range(3):
            notes = Notes()
            subscription = recorder.subscribe(notes) if index in recorded_steps else None
            step(torch.randn(8, 4))
            if subscription:
                assert mode_is_on()
                subscription.remove()
        return counter.frame_count, counter.op_count, model.linear.weight.tolist(), model.linear.weight.grad.tolist()

    plain = run(())
    with listening():
        assert run(()) == plain
    if build is not compiled_step:  # which is slow to compile
        assert run((1, 2)) == plain


def test_dynamo_may_list_torchs_functions_meanwhile():
    def draw(p):
        return torch.multinomial(p, 1) if not torch.overrides.has_torch_function((p,)) else p

    for _ in range(2):
        with listening():
            torch._dynamo.trace_rules.get_torch_obj_rule_map.cache_clear()  # as `init_process_group` does
            assert torch.compile(draw, backend="eager", fullgraph=True)(torch.ones(1)) == 0
    assert torch.compile(draw, backend="eager", fullgraph=True)(torch.ones(1)) == 0
    torch._dynamo.trace_rules.get_torch_obj_rule_map.cache_clear()


def test_recording_starts_again_after_the_listener_left_during_compiled_code():
    subscription = recorder.subscribe(notes := Notes())
    leave = torch.compiler.disable(lambda: subscription.remove())
    torch.compile(lambda x: (leave(), x + 1), backend="eager")(PROBE)
    assert record(lambda: PROBE + 1)[1] is not None
    assert not notes.errors


def test_a_compiled_loss_is_replayed_eagerly():
    model = nn.Linear(4, 4)
    loss = torch.compile(lambda out, x: (out - x).square().mean(), backend="aot_eager")
    x = torch.randn(8, 4)
    value, recording = record(lambda: loss(model(x), x) * 2)
    assert (replay(recording), recording.modules) == (value, [model])
    assert "compiled" in recording.gap


def test_selective_checkpointing_does_not_see_the_copies():
    weight, x, seen = torch.randn(4, requires_grad=True), torch.randn(4), []

    def policy(context, op, *args, **kwargs):
        seen.append(op)
        return CheckpointPolicy.MUST_SAVE

    with listening():
        contexts = lambda: create_selective_checkpoint_contexts(policy)  # noqa: E731
        checkpoint(lambda w: (w * x).sin().sum(), weight, use_reentrant=False, context_fn=contexts).backward()
    assert torch.ops.aten.clone.default not in seen


class Tagged(torch.Tensor):
    pass


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "step",
    [
        lambda w, x: (x.as_subclass(Tagged) @ w).sum(),
        lambda w, x: torch.sparse.mm(x.to_sparse(), w).sum(),
        lambda w, x: (x.to_sparse_csr() @ w).sum(),
        lambda w, x: (torch.nested.nested_tensor([x, x[:2]], layout=torch.jagged) * 2).values().sum() * w.sum(),
    ],
    ids=["subclass", "sparse", "csr", "jagged"],
)
def test_other_kinds_of_tensor_are_replayed(step):
    weight, x = nn.Parameter(torch.randn(4, 4)), torch.randn(4, 4)
    value, recording = record(lambda: step(weight, x))
    assert type(value) is type(step(weight, x))
    assert replay(recording) == value


def test_a_loop_inside_a_modules_forward_is_recorded():
    class Loop(nn.Module):
        def forward(self, model):
            recorder.restart()
            return train_step(model, torch.ones(4))

    model = nn.Linear(4, 1)
    with listening():
        assert Loop()(model).modules == [model]


def test_a_failure_of_the_recorder_does_not_reach_the_loop(monkeypatch):
    monkeypatch.setattr(tape, "replace_arrays", lambda *_: 1 / 0)
    model = nn.Linear(4, 1)
    with listening():
        recorder.restart(torch.ones(4))
        assert train_step(model, torch.ones(4)) is None
    assert model.weight.grad.tolist() == [[1, 1, 1, 1]]


def test_ctrl_c_in_a_module_is_reported_and_recording_goes_on():
    def interrupt(*_):
        raise KeyboardInterrupt

    model = nn.Linear(4, 1)
    with listening() as notes:
        with model.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
            model(torch.ones(4))
        assert notes.errors[0][1].modules == [model]
        assert train_step(model, torch.ones(4)).gap is None
    gc.collect()
    assert not mode_is_on()
