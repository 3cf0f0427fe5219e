import math
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from surefoot import Guard, TrainingDiverged
from surefoot._state.checksums import checksums
from tests.recovery.runs import Run, loss_fn, mlp


def test_a_pruned_weight_goes_back_under_its_new_name():
    run = Run().train(25)
    prune.l1_unstructured(run.model[0], "weight", 0.25)
    incident = run.train(10).roll_back()
    assert run.model[0].weight_orig.tolist() == run.weights[incident.restored_step]["0.weight"]
    assert incident.restored_step == 20
    assert "keep their values: 0.weight_mask" in incident.message
    assert run.optimizer.state[run.model[0].weight_orig]["step"] == 20


def test_pruning_that_was_made_permanent_is_not_undone():
    run = Run()
    prune.l1_unstructured(run.model[0], "weight", 0.25)
    prune.remove(run.train(25).model[0], "weight")
    with pytest.raises(TrainingDiverged, match=r"step 20 cannot be restored, because 0\.weight is absent there"):
        run.train(10).roll_back()
    assert run.guard.incidents[-1].restored_step is None


def swap_in(run, index, layer):
    old = set(run.model[index].parameters()) if layer is not run.model[index] else set()
    run.model[index] = layer
    for parameter in old:
        run.optimizer.state.pop(parameter)
    run.optimizer.param_groups[0]["params"] = list(run.model.parameters())


CHANGES = {
    "a new head of the same shape": lambda run: swap_in(run, 2, nn.Linear(8, 1)),
    "a deeper head": lambda run: swap_in(run, 2, nn.Sequential(nn.Linear(8, 2), nn.Linear(2, 1))),
    "weight norm": lambda run: swap_in(run, 0, parametrizations.weight_norm(run.model[0])),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_changed_model_goes_back_to_the_step_of_the_change(change):
    run = Run(on_divergence="ignore").train(25)
    change(run)
    assert run.train(8).roll_back().restored_step == 25
    assert run.is_back_at(25)
    assert run.train(5).guard.counts["rollbacks"] == 1


@pytest.mark.parametrize("width", [8, 2000], ids=["saved", "left out"])
def test_a_run_goes_on_after_a_rollback_across_a_new_parameter_group(width):
    model = mlp(width)
    model[0].requires_grad_(False)
    optimizer = torch.optim.Adam(model[2].parameters(), lr=1e-4)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    run = Run(model, optimizer, scheduler, on_divergence="ignore").train(25)
    optimizer.add_param_group({"params": model[0].requires_grad_().parameters(), "lr": optimizer.param_groups[0]["lr"]})
    restored = run.train(8).roll_back().restored_step
    assert (restored, run.is_back_at(restored)) == (20 if width == 8 else 25, True)
    assert not optimizer.state.get(model[0].weight)
    run.train(15)
    assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([1e-4 * 0.9**48] * 2)


def test_a_cache_that_has_grown_is_not_shrunk():
    class Cached(nn.Linear):
        def forward(self, x):
            return super().forward(x) * self.table[self.length - 1]

        def grow(self, length):
            self.length = length
            self.register_buffer("table", torch.ones(length), persistent=False)

    model = Cached(4, 1)
    model.grow(2)
    run = Run(model).train(25)
    model.grow(4)
    assert "keep their values: table" in run.train(10).roll_back().message
    assert run.train(1).guard.counts["faults"] == 1


def frozen_base():
    model = nn.Sequential(nn.Linear(4, 300), nn.Linear(300, 300), nn.Linear(300, 1))  # 360 kB
    model[:2].requires_grad_(False)
    return model


def test_frozen_weights_are_left_out():
    run = Run(frozen_base(), snapshot_directory="snapshots", max_snapshot_bytes=60_000).train(35)
    assert max(path.stat().st_size for path in Path("snapshots").iterdir()) < 60_000
    assert run.is_back_at(run.roll_back().restored_step)


def test_a_frozen_weight_that_was_overwritten_is_not_called_restored():
    run = Run(frozen_base()).train(35)
    run.model[1].weight.data[7, 7] += 1e-3
    with pytest.raises(TrainingDiverged, match=r"1\.weight was frozen, so it was not saved, and it has changed"):
        run.roll_back()


def test_frozen_weights_that_keep_changing_are_saved():
    run = Run(frozen_base())
    run.after_update = lambda: run.model[1].weight.data.mul_(0.999)
    assert run.train(35).roll_back().restored_step == 20
    assert run.is_back_at(20)


def test_another_frozen_base_is_refused_by_a_new_process():
    Run(frozen_base(), snapshot_directory="snapshots").train(1)
    with pytest.raises(ValueError, match=r"of another run: 0\.weight was frozen"):
        Run(frozen_base(), snapshot_directory="snapshots").guard.restore_latest()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8])
def test_a_checksum_sees_a_change_to_any_one_element(dtype):
    tensor = torch.arange(14).to(dtype)[1:]  # neither aligned nor a whole number of words
    changed = [tensor.clone().index_fill_(0, torch.tensor(index), 99) for index in range(13)]
    same, copy, *others = checksums([tensor, tensor.clone(), *changed])
    assert same == copy
    assert same not in others


def test_quantized_and_offloaded_frozen_weights_are_no_obstacle():
    quantization, accelerate = pytest.importorskip("torchao.quantization"), pytest.importorskip("accelerate")
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8), nn.BatchNorm1d(8).eval(), nn.Linear(8, 1))
    model[:3].requires_grad_(False)
    quantization.quantize_(model[0], quantization.Int8WeightOnlyConfig())
    accelerate.cpu_offload(model[1:3], "cpu")
    optimizer = torch.optim.Adam(model[3].parameters())
    expected = model(x := torch.randn(2, 4))
    guard = Guard(model, optimizer, on_fault="rollback", directory=None)
    for step in range(3):
        if step == 2:
            model[3].bias.data.fill_(math.nan)
        guard.step(x, loss_fn)
    assert "The state from before step 0 is restored." in guard.incidents[-1].message
    assert torch.equal(model(x), expected)


@pytest.mark.parametrize("outputs", [1, 3])
def test_an_old_head_that_the_optimizer_still_holds_is_not_forced_into_the_new_one(outputs):
    model = mlp(8)
    optimizer = torch.optim.Adam(model.parameters())
    guard = Guard(model, optimizer, on_fault="rollback", directory=None)

    def train(batches):
        for x in guard.watch(batches):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

    good = torch.randn(8, model[0].in_features)
    train([good] * 20)
    model[2] = nn.Linear(8, outputs)
    optimizer.add_param_group({"params": model[2].parameters()})
    at_the_change = model[2].weight.tolist()
    train([good] * 5 + [good * math.nan] * 11)
    assert guard.incidents[-1].restored_step == 20
    assert model[2].weight.tolist() == at_the_change


def test_a_layer_with_only_buffers_that_was_replaced_by_a_wider_one_is_said_not_to_fit():
    model = nn.ModuleDict({"net": nn.Linear(4, 4), "norm": nn.BatchNorm1d(2, affine=False)})
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    guard = Guard(model, optimizer, on_fault="rollback", directory=None)

    def train(batches):
        for x in guard.watch(batches):
            optimizer.zero_grad()
            model["norm"](model["net"](x)[:, : model["norm"].num_features]).pow(4).mean().backward()
            optimizer.step()

    good = torch.randn(8, 4)
    train([good] * 20)
    model["norm"] = nn.BatchNorm1d(3, affine=False)
    with pytest.raises(TrainingDiverged, match=r"norm\.running_mean belongs to a new layer of another shape"):
        train([good] * 5 + [good * math.nan] * 11)
    assert model["norm"].running_mean.shape == (3,)
