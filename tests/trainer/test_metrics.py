import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torchmetrics import MetricCollection
from torchmetrics.classification import MulticlassAccuracy, MulticlassF1Score

from surefoot import Trainer
from surefoot.callbacks import on_end_epoch, on_step_training
from tests.trainer.runs import batches, fitted, make


def test_means_weigh_each_sample_alike_and_torchmetrics_see_the_whole_phase():
    x, y = (torch.cat(column) for column in zip(*batches(3), strict=True))
    f1 = MulticlassF1Score(3)
    trainer = make(metrics={"acc": "acc", "again": F.cross_entropy, "f1": f1})
    history = trainer.fit(batches(seed=2), [(x[:20], y[:20]), (x[20:], y[20:])], epochs=2)
    y_pred = trainer.state.model.eval()(x)
    assert history[-1]["val_loss"] == history[-1]["val_again"] == pytest.approx(F.cross_entropy(y_pred, y).item())
    assert history[-1]["val_acc"] == pytest.approx((y_pred.argmax(1) == y).float().mean().item())
    assert history[-1]["val_f1"] == pytest.approx(f1(y_pred, y).item())


def test_the_running_loss_is_fresh_at_every_step():
    seen = []
    fitted(batches(30), on_step_training(lambda state: seen.append(dict(state.metrics))), epochs=2)
    losses = [metrics["loss"] for metrics in seen]
    windows = [losses[max(0, end - 50) : end] for end in range(1, 61)]
    assert [metrics["running_loss"] for metrics in seen] == pytest.approx([sum(w) / len(w) for w in windows])


def test_a_collection_and_a_metric_per_class_are_reported():
    result = make(metrics=MetricCollection({"each": MulticlassAccuracy(3, average=None)})).test(batches())
    assert len(result["test_each"]) == 3


def test_what_a_callback_adds_goes_into_the_history():
    trainer = fitted(batches(), on_end_epoch(lambda state: state.metrics.update(mine=state.epoch)), epochs=2)
    assert [epoch["mine"] for epoch in trainer.state.history] == [0, 1]


def scored(y_pred, y_true, *metrics):
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    trainer = Trainer(nn.Identity(), optimizer, lambda *_: torch.zeros(()), metrics=metrics, guard=False)
    return trainer.test([(torch.tensor(y_pred), torch.tensor(y_true))])


def test_named_metrics_have_their_usual_values():
    assert scored([1.0, 3.0], [0.0, 0.0], "loss", "mae", "mse") == {
        "test_loss": 0,
        "test_mae": 2,
        "test_mse": 5,
    }
    assert scored([[0.0, 1.0]] * 3, [1, 0, -100], "accuracy")["test_accuracy"] == 0.5
    assert scored([[0.0, 1.0]] * 2, [[0.3, 0.7], [0.9, 0.1]], "acc")["test_acc"] == 0.5


def test_a_metric_of_the_wrong_shape_is_refused():
    with pytest.raises(ValueError, match="Accuracy needs class scores"):
        scored([[0.5], [0.5]], [1, 0], "acc")
    with pytest.raises(ValueError, match="Accuracy needs class scores"):
        scored([[0.5, 0.1]], [[1.0, 1.0]], "acc")
    with pytest.raises(ValueError, match="'eq' must return one number"):
        scored([1, 2], [1, 0], torch.eq)
