"""Console output, in the shape that each program gives it."""

import math

import pytest

from surefoot._errors import UsageError
from tests.logs.reading import read_curve, verdicts, written


def megatron(step, loss, skipped=0, nans=0):
    loss = "" if loss is None else f" lm loss: {loss:E} |"
    return (
        f" [2025-01-02 03:04:05] iteration {step:8d}/  500 | elapsed time per iteration (ms): 7.5 |"
        f"{loss} loss scale: 1.0 | number of skipped iterations: {skipped:3d} | number of nan iterations: {nans:3d} |"
    )


LINES = {
    "nanoGPT": "iter {step}: loss {loss}, time 35.1ms, mfu 3.2%".format,
    "bars": "step {step:4d} | loss: {loss} | lr 6.0e-04 | norm: 0.5 | dt: 3.5ms | tok/sec: 9.5".format,
    "no spaces": "step:{step}/600 train_loss:{loss} train_time:15ms step_avg:3.5ms".format,
    "Megatron": megatron,
    "mmengine": "01/02 03:04:05 - mmengine - INFO - Epoch(train) [1][{step:3d}/90] loss_cls: 7.0 loss: {loss}".format,
    "mmengine by iteration": "2025/01/02 03:04:05 - mmengine - INFO - Iter(train) [ {step}/900]  loss: {loss}".format,
    "mmcv": "2025-01-02 03:04:05,678 - mmdet - INFO - Epoch [1][{step}/90]\tlr: 2.0e-02, loss: {loss}".format,
    "torchvision": "Epoch: [0]  [{step}/90]  eta: 0:00:25  lr: 0.001  loss: {loss} (7.0)  time: 4.1".format,
    "pasted from a page": "iter\xa0{step}:\xa0loss\xa0{loss}".format,
    "tutorial": "Epoch [1/5], Step [{step}/600], Loss: {loss}.".format,
    "colors": "[rank0]: INFO \x1b[31mstep: {step:2d} \x1b[32mloss: {loss}\x1b[0m".format,
    "dict": "{{'step': {step}, 'loss': np.float32({loss})}}".format,
    "tensor": "INFO step={step} loss=tensor({loss}, grad_fn=<MeanBackward0>)".format,
    "sentence": "At 10:02, step {step}, the data is fine, loss is {loss}".format,
    "tqdm": "Epoch 0:  11%|█ | {step}/90 [00:01<00:08, 9.1it/s, v_num=0, train_loss={loss}]".format,
    "Keras": "{step}/90 ━━━━━━ 3s 2ms/step - accuracy: 0.9 - loss: {loss}".format,
}
CLUTTER = [
    '{"seed": 1}',
    "    total_loss = 0.0",
    "loss_scale ........ 0",
    "best loss: inf, val_loss_every=125",
    "step 10: train loss 9.5, val loss 9.5",
    "Test: [ 0/196]  Loss: 9.5 (9.5)",
    "Epoch(val) [1][5/9]  loss: 9.5",
    " validation loss at iteration 10 | lm loss value: 9.5E+00 |",
]


@pytest.mark.parametrize("name", LINES)
@pytest.mark.parametrize("clutter", [[], CLUTTER], ids=["alone", "cluttered"])
def test_the_training_loss_is_read_by_step(name, clutter):
    steps, losses = [10, 20, 30, 40], [2.5, 1e-05, 0.125, math.nan]
    lines = [LINES[name](step=step, loss=loss) for step, loss in zip(steps, losses, strict=True)]
    curve = read_curve(written([*clutter, *lines, "Saving the model"]))
    assert (curve.steps, repr(curve.losses)) == (steps, repr(losses))


@pytest.mark.parametrize("quote", ["", "'"], ids=["transformers 4", "transformers 5"])
def test_a_failed_transformers_run_is_found_between_progress_bars(quote):
    lines = []
    for row, (loss, norm) in enumerate([(2.5, 1.5), (2.25, 1.5), (0, "nan")], 1):
        values = {"loss": loss, "grad_norm": norm, "learning_rate": 5e-05, "epoch": row / 4}
        pairs = ", ".join(f"'{name}': {quote}{value}{quote}" for name, value in values.items())
        lines += [f"\r 3%|▎ | {row}0/900 [00:01<00:08, 9.1it/s]{{{pairs}}}", "{'eval_loss': 9.5, 'epoch': 0.5}"]
    [verdict] = verdicts([*lines, "{'train_runtime': 3.5, 'train_loss': 1.5, 'epoch': 0.75}"])
    assert verdict.failure == "The loss was not finite at row 3 (epoch 0.75). The learning rate was 5e-05."


@pytest.mark.parametrize(
    ("line", "failed"),
    [(megatron(3, None), True), (megatron(3, 2.0, skipped=1, nans=1), True), (megatron(3, None, skipped=1), False)],
)
def test_megatron_leaves_out_a_nan_loss_but_also_that_of_a_skipped_step(line, failed):
    [verdict] = verdicts([megatron(1, 2.5), megatron(2, 2.5), line, megatron(4, 2.5)])
    assert verdict.failure == ("The loss was not finite at step 3." if failed else None)


def test_a_run_that_skips_every_step_from_some_point_is_not_called_healthy():
    with pytest.raises(UsageError, match="without a loss from line 6"):
        verdicts([megatron(step, 2.5) if step < 5 else megatron(step, None, skipped=1) for step in range(12)])


def test_a_nan_on_a_line_without_a_step_counts():
    [verdict] = verdicts([*(f"Epoch: [0] [{step}/9] loss: 2.5" for step in range(4)), "Loss is nan, stopping training"])
    assert verdict.failure.startswith("The loss was not finite at step 3")


def test_headings_give_the_fold_and_the_epoch_and_a_bar_counts_once_per_batch():
    lines = []
    for fold in (1, 2):
        lines.append(f"--- Fold {fold} ---")
        for epoch in (1, 2):
            lines += [f"Epoch {epoch}/2", "\r".join(f"{i}/2 [====] - loss: {epoch}.{i}" for i in (1, 1, 2, 2))]
    found = [(verdict.curve.name, verdict.curve.steps, verdict.curve.losses) for verdict in verdicts(lines)]
    assert found == [(f"fold {fold}", [1, 2, 3, 4], [1.1, 1.2, 2.1, 2.2]) for fold in (1, 2)]


def test_options_name_what_is_abbreviated():
    curve = read_curve(written(["s:0 tel:9.5", "s:0 trl:2.5", "s:1 trl:0.125"]), loss="trl", step="s")
    assert (curve.steps, curve.losses) == ([0, 1], [2.5, 0.125])


def test_a_byte_that_is_not_utf_8_spoils_only_its_line():
    path = written([])
    path.write_bytes(b"\xe2\x96\niter 1: loss 2.5\n")
    assert read_curve(path).losses == [2.5]
