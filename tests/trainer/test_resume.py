import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassF1Score

from surefoot import Trainer, callbacks
from surefoot.callbacks import add_to_loss, on_step_training, once, once_per_epoch, only_if
from surefoot.schedules import Cosine, Scheduler, WarmUp
from tests.trainer.runs import assert_same_model, batches, fitted, make, parts


class Noisy(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + torch.randn(4), y


def run(*extra, own_generator, checkpoint=None, bad=()):
    model, optimizer, criterion = parts()
    trainer = Trainer(
        model,
        optimizer,
        criterion,
        callbacks=[
            once(add_to_loss(lambda s: s.y_pred.sum())),
            once_per_epoch(add_to_loss(lambda s: s.y_pred.mean())),
            *extra,
        ],
        metrics=["acc", MulticlassF1Score(3)],
        scheduler=Scheduler(optimizer, WarmUp(Cosine(0.1, steps=9), steps=2)),
        accumulate=2,
        on_fault="skip",
    )
    if checkpoint:
        trainer.load_state_dict(torch.load(checkpoint, weights_only=True))
        torch.manual_seed(99)
    data = Noisy(*(torch.cat(column) for column in zip(*batches(bad=bad), strict=True)))
    generator = torch.Generator().manual_seed(3) if own_generator else None
    trainer.fit(DataLoader(data, 8, shuffle=True, generator=generator), DataLoader(Noisy(*batches(1)[0]), 4), epochs=3)
    return trainer


def save(state):
    torch.save(state.trainer.state_dict(), "run.pt")


@pytest.mark.filterwarnings("ignore:The ``compute`` method")  # torchmetrics takes loaded counts for none
@pytest.mark.parametrize("bad", [(), (2,)])
@pytest.mark.parametrize("own_generator", [False, True])
@pytest.mark.parametrize(
    ("hook", "step"),
    [("on_checkpoint", 2), ("on_end_epoch", 5), *(("on_step_training", n) for n in (3, 4, 5))],
)
def test_a_resumed_run_equals_the_unbroken_one(hook, step, own_generator, bad):
    due = only_if(lambda state: state.step == step and (state.batch_index % 2 or state.phase != "train"))
    whole = run(due(getattr(callbacks, hook)(save)), own_generator=own_generator, bad=bad)
    resumed = run(checkpoint="run.pt", own_generator=own_generator, bad=bad)
    assert_same_model(resumed, whole)
    assert resumed.state.history == whole.state.history


def test_a_run_stopped_by_the_flag_resumes_in_mid_epoch():
    stop = on_step_training(lambda state: setattr(state, "stop_training", state.step == 4))
    torch.save(run(stop, own_generator=False).state_dict(), "run.pt")
    assert_same_model(run(checkpoint="run.pt", own_generator=False), run(own_generator=False))


def test_one_checkpoint_serves_twice():
    saved = fitted(batches()).state_dict()
    for _ in range(2):
        trainer = make()
        trainer.load_state_dict(saved)
        trainer.fit(batches(), epochs=2)
        assert_same_model(trainer, fitted(batches(), epochs=2))


def test_a_checkpoint_inside_a_window_says_what_it_lacks(caplog):
    fitted(batches(2), on_step_training(save), accumulate=2)
    assert caplog.text.count("inside an accumulation window") == 1


def test_a_foreign_checkpoint_is_refused():
    with pytest.raises(ValueError, match="no checkpoint of a Trainer"):
        make().load_state_dict(parts()[0].state_dict())
