import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset

from surefoot import Trainer
from surefoot.callbacks import (
    add_to_loss,
    on_criterion,
    on_end,
    on_forward,
    on_sample,
    on_step_training,
    on_step_validation,
)
from surefoot.schedules import Linear, Scheduler
from tests.trainer.runs import Recorder, assert_same_model, batches, fitted, make, parts


@settings(max_examples=20)
@given(
    count=st.integers(1, 7),
    accumulate=st.integers(1, 3),
    clip=st.sampled_from([{}, {"clip_norm": 0.1}, {"clip_value": 0.01}]),
    autocast=st.sampled_from([None, torch.bfloat16]),
    guard=st.booleans(),
)
def test_a_run_equals_the_loop_written_by_hand(count, accumulate, clip, autocast, guard):
    data = batches(count)
    model, optimizer, criterion = parts()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    for window in [data[start : start + accumulate] for start in range(0, count, accumulate)] * 2:
        optimizer.zero_grad()
        for x, y in window:
            with torch.autocast("cpu", autocast, enabled=autocast is not None):
                loss = criterion(model(x), y)
            (loss / len(window)).backward()
        if "clip_norm" in clip:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        if "clip_value" in clip:
            nn.utils.clip_grad_value_(model.parameters(), 0.01)
        optimizer.step()
        scheduler.step()

    ours = parts()
    options = {"accumulate": accumulate, "autocast": autocast, "guard": guard, "progress": False, **clip}
    Trainer(*ours, scheduler=torch.optim.lr_scheduler.ExponentialLR(ours[1], 0.9), **options).fit(data, epochs=2)
    assert_same_model(ours[0], model)


def test_evaluation_changes_nothing_and_names_its_phase():
    trainer, data = make(), batches(2)
    model = trainer.state.model
    model[3].eval()
    validation, test = trainer.evaluate(data), trainer.test(data)
    assert [module.training for module in model] == [True, True, True, False, True]
    assert_same_model(model, parts()[0])
    expected = sum(F.cross_entropy(model.eval()(x), y).item() for x, y in data) / 2
    assert (validation, test) == (
        {"val_loss": pytest.approx(expected)},
        {"test_loss": pytest.approx(expected)},
    )


def test_epochs_count_those_already_done(caplog):
    trainer = fitted(batches(), epochs=2)
    assert len(trainer.fit(batches(), epochs=3)) == 3
    assert len(trainer.fit(batches())) == 3
    assert "epochs=1 counts the 3 already done" in caplog.text


def test_callbacks_replace_the_batch_the_prediction_and_the_loss():
    other = batches(1, seed=9)[0]
    swap = on_sample(lambda state: setattr(state, "batch", other))
    double = on_forward(lambda state: setattr(state, "y_pred", state.y_pred * 2))
    square = on_criterion(lambda state: setattr(state, "loss", state.loss**2))
    ours = fitted(batches(3), swap, double, square)
    model, optimizer, _ = parts()
    Trainer(model, optimizer, lambda y_pred, y: F.cross_entropy(y_pred * 2, y) ** 2).fit([other] * 3)
    assert_same_model(ours, model)


@pytest.mark.parametrize(("accumulate", "seen"), [(1, 3), (2, 4)])
def test_the_stop_flag_ends_the_run_after_the_current_update(accumulate, seen):
    stop = on_step_training(lambda state: state.batch_index == 2 and setattr(state, "stop_training", True))
    stopped = fitted(batches(), stop, epochs=3, accumulate=accumulate)
    assert_same_model(stopped, fitted(batches()[:seen], accumulate=accumulate))


@pytest.mark.parametrize("guard", [True, False])
def test_a_callback_can_withhold_an_update(guard):
    trainer = fitted(batches(3), on_criterion(lambda state: setattr(state, "skipped", True)), guard=guard)
    assert all(map(torch.equal, trainer.state.model.parameters(), parts()[0].parameters()))
    assert trainer.state.history == [{"skipped": 3}]


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_every_on_end_runs_after_an_exception_and_hides_nothing(error):
    seen = []

    @on_step_validation
    def fail(state):
        raise error

    trainer = make(fail, on_end(lambda state: [][0]), on_end(lambda state: seen.append(state.exception)))
    with pytest.raises(error) as raised:
        trainer.fit(batches(), batches())
    assert seen == [raised.value]
    assert torch.is_grad_enabled()
    assert trainer.state.model.training


def test_a_failing_on_end_is_raised_after_the_others_ran():
    recorder = Recorder()
    with pytest.raises(IndexError):
        fitted(batches(1), on_end(lambda state: [][0]), recorder)
    assert recorder.calls[-1] == "on_end"


class Sum(nn.Linear):
    def forward(self, a, b=0):
        return super().forward(a + b)


@pytest.mark.parametrize(
    "form",
    [
        lambda a, b: (a, b, a),
        lambda a, b: ([a, b], a),
        lambda a, b: {"a": a, "b": b},
        lambda a, b: a + b,
        lambda a, b: [a + b],
    ],
)
def test_each_form_of_batch_reaches_the_model(form):
    model, a, b = Sum(2, 2), torch.ones(3, 2), torch.rand(3, 2)
    trainer = Trainer(model, torch.optim.SGD(model.parameters()), lambda y_pred, _: y_pred.sum(), device="cpu")
    assert trainer.evaluate([form(a, b)]) == {"val_loss": pytest.approx(model(a, b).sum().item())}


def test_data_of_unknown_length_is_accumulated_to_its_end():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(batches(5))

    loader = DataLoader(Stream(), batch_size=None, generator=torch.Generator())
    assert_same_model(fitted(loader, accumulate=2), fitted(batches(5), accumulate=2))


def test_float16_gets_a_scaler_whose_overflows_hold_the_scheduler(caplog):
    model, optimizer, criterion = parts()
    scheduler = Scheduler(optimizer, Linear(0.01, slope=0.001))
    trainer = Trainer(
        model, optimizer, lambda *pair: 20 * criterion(*pair), autocast=torch.float16, scheduler=scheduler
    )
    trainer.fit(batches(12))
    assert 0 < scheduler.last_epoch == optimizer.state[model[0].weight]["step"] < 12
    assert trainer.incidents == caplog.messages == []


def test_a_plateau_scheduler_steps_once_per_epoch_on_the_validation_loss():
    model, optimizer, criterion = parts()
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
    history = Trainer(model, optimizer, criterion, scheduler=scheduler).fit(batches(), batches(2), epochs=3)
    assert (scheduler.last_epoch, scheduler.best) == (3, min(epoch["val_loss"] for epoch in history))


@pytest.mark.parametrize("guard", [True, False])
def test_an_optimizer_that_needs_a_closure_gets_one(guard):
    model, x = nn.Linear(2, 1), torch.eye(2)
    trainer = Trainer(model, torch.optim.LBFGS(model.parameters()), F.mse_loss, guard=guard)
    assert trainer.fit([(x, x[:, :1])], epochs=2)[-1]["loss"] < 1e-6


def test_an_optimizer_s_own_zero_grad_is_used():
    class Keeping(torch.optim.SGD):
        def zero_grad(self):
            pass

    model = nn.Linear(1, 1)
    Trainer(model, Keeping(model.parameters()), lambda y_pred, _: y_pred.sum()).fit([torch.ones(1)] * 3)
    assert model.bias.grad == 3


def test_loss_fn_repeats_the_callbacks_that_change_a_step_and_no_others():
    recorder, data = Recorder(), batches(2)
    trainer = make(recorder, add_to_loss(lambda state: 5.0))
    trainer.test(data)
    state, calls = trainer.state, len(recorder.calls)
    loss = state.loss
    assert torch.equal(state.last_batch[0], data[-1][0])
    assert state.loss_fn(state.model.eval(), state.last_batch) == loss > 5
    assert state.loss is loss
    assert len(recorder.calls) == calls


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"accumulate": 0}, "accumulate must be an integer"),
        ({"clip_norm": -1}, "clip_norm must be above 0"),
        ({"autocast": True}, "autocast must be"),
        ({"scheduler": Linear(1, slope=0)}, r"Scheduler\(optimizer, Linear"),
        ({"scheduler": Scheduler(parts()[1], 0.1)}, "another optimizer"),
        ({"callbacks": [print]}, "has no hook"),
        ({"callbacks": [Recorder]}, "with brackets"),
        ({"metrics": ["f1"]}, "No metric is named 'f1'"),
        ({"metrics": {"loss": F.mse_loss}}, "is taken"),
        ({"on_fault": "ignore"}, "on_fault"),
        ({"on_fualt": "skip"}, "on_fualt"),
        ({"guard": False, "on_fault": "skip"}, "nothing takes these options: on_fault"),
    ],
)
def test_bad_options_are_refused_at_construction(options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        Trainer(*parts(), **options)


@pytest.mark.parametrize(
    ("run", "cause"),
    [
        (lambda: make().fit([]), "training data has no batches"),
        (lambda: make().test([]), "test data has no batches"),
        (lambda: make().fit(iter(batches()), epochs=2), "one epoch uses up"),
        (lambda: make().fit(*batches(1)[0]), "iterable of batches"),
        (lambda: make().fit(batches(), 3), "iterable of batches"),
        (lambda: make().fit(batches(), epochs=1.5), "epochs must be an integer"),
        (lambda: Trainer(*parts()[:2], nn.CrossEntropyLoss(reduction="none")).fit(batches()), r"shape \[8\]"),
        (lambda: fitted(batches(), on_step_training(lambda s: s.trainer.test(batches()))), "is running"),
    ],
)
def test_bad_runs_are_refused(run, cause):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=cause):
        run()


@pytest.mark.gpu
def test_the_model_and_the_batches_move_to_the_device():
    trainer = fitted(batches(), device="cuda", metrics=["acc"])
    assert trainer.state.x.is_cuda
    assert trainer.state.model[0].weight.is_cuda
