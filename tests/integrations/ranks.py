"""Runs on both ranks under torchrun, and writes how each scenario went to a file per rank."""

import gc
import math
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.nn.parallel import DistributedDataParallel

from surefoot import TrainingDiverged, all_finite
from surefoot.integrations import huggingface, lightning
from tests.distributed.launching import run_scenarios
from tests.guard.rigs import line_of, make_batch, without, without_samples
from tests.integrations.entry_points import (
    AccelerateRun,
    HuggingFaceRun,
    LightningRun,
    ManualModule,
    Module,
    as_loader,
    failing_at,
)
from tests.integrations.test_check_gradients import Right

PATIENCE = timedelta(seconds=60)


class LightningDdp(LightningRun):
    """Takes pairs of batches, one for each rank."""

    check_gradients = lightning.CheckGradients

    def strategy(self):
        return DDPStrategy(process_group_backend="gloo", timeout=PATIENCE)

    def train(self, pairs, callbacks=(), *, save_to=None, resume_from=None, epochs=1):
        saving = [ModelCheckpoint(save_to, filename="{epoch}", save_top_k=-1)] if save_to else []
        settings = {"strategy": self.strategy(), "devices": 2, "use_distributed_sampler": False, "max_epochs": epochs}
        self.build([*callbacks, *saving], enable_checkpointing=bool(save_to), **settings)
        loader = as_loader([pair[dist.get_rank()] for pair in pairs])
        self.trainer.fit(self.module, loader, ckpt_path=resume_from and min(Path(resume_from).iterdir()))
        return self

    @staticmethod
    def at_epoch_end(action):
        return LambdaCallback(on_train_epoch_end=lambda *_: action())


class ManualLightningDdp(LightningDdp):
    module_class = ManualModule


class Sharded(Module):
    def configure_model(self):
        fully_shard(self.model, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        self.run.optimizer = self.run.make_optimizer(list(self.parameters()))
        self.run.scheduler = type(self.run.scheduler)(self.run.optimizer, 0.99)
        return super().configure_optimizers()


class LightningFsdp(LightningDdp):
    module_class = Sharded

    def strategy(self):
        return ModelParallelStrategy(2, 1, save_distributed_checkpoint=False, timeout=PATIENCE)


class HuggingFaceDdp(HuggingFaceRun):
    check_gradients = huggingface.CheckGradients
    wrapper = DistributedDataParallel

    def train(self, pairs, callbacks=(), *, save_to=None, resume_from=None, epochs=1):
        saving = {"save_strategy": "epoch", "output_dir": save_to} if save_to else {}
        batches = [batch for pair in pairs for batch in pair]  # the Trainer deals them out in turn
        self.build(batches, callbacks, ddp_backend="gloo", ddp_timeout=60, num_train_epochs=epochs, **saving)
        self.trainer.train(resume_from and f"{resume_from}/checkpoint-{len(pairs)}")
        assert isinstance(self.trainer.model_wrapped, self.wrapper)
        return self

    @staticmethod
    def at_epoch_end(action):
        callback = transformers.TrainerCallback()
        callback.on_epoch_end = lambda *args, **kwargs: action()
        return callback


class HuggingFaceFsdp(HuggingFaceDdp):
    wrapper = FSDPModule

    def build(self, *args, **kwargs):
        """Do on the CPU what Accelerate does for `fsdp=True` on GPUs only."""
        state = super().build(*args, **kwargs).trainer.accelerator.state
        state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, FullyShardedDataParallelPlugin(fsdp_version=2)
        PartialState().distributed_type, self.trainer.is_fsdp_enabled = DistributedType.FSDP, True
        return self


class Gathering(transformers.Trainer):
    def compute_loss(self, *args, **kwargs):
        loss = super().compute_loss(*args, **kwargs)
        self.accelerator.gather_for_metrics(loss.detach()).mean().item()  # as TRL's trainers do
        return loss


class HuggingFaceGathering(HuggingFaceDdp):
    def build(self, *args, **kwargs):
        return super().build(*args, trainer_class=Gathering, **kwargs)


class AccelerateDdp(AccelerateRun):
    def train(self, pairs):
        return super().train([batch for pair in pairs for batch in pair])


RUNS = {
    "lightning": LightningDdp,
    "lightning-manual": ManualLightningDdp,
    "lightning-fsdp2": LightningFsdp,
    "huggingface": HuggingFaceDdp,
    "huggingface-fsdp2": HuggingFaceFsdp,
    "accelerate": AccelerateDdp,
}
SCENARIOS = {}


def scenario(*names):
    def register(function):
        SCENARIOS.update({f"{function.__name__}[{name}]": (function, RUNS[name]) for name in names or RUNS})
        return function

    return register


def pairs_of(count, faults=None, ranks=(1,)):
    return [
        [make_batch(100 * rank + index, (faults or {}).get(index) if rank in ranks else None) for rank in range(2)]
        for index in range(count)
    ]


@scenario(*(name for name in RUNS if name != "lightning-manual"))
def bad_samples_are_dropped_on_their_rank(run):
    for accumulate in (1, 3):
        faults = {1: "input", 4: "forward", 8: "input"}
        pairs, settings = pairs_of(12, faults), {"accumulate": accumulate, "clip": 0.5}
        filtered = list(
            zip([pair[0] for pair in pairs], without_samples([pair[1] for pair in pairs], faults), strict=True)
        )
        expected = run(**settings).train(filtered).state()
        guarded = run(guard={"drop_samples": True}, **settings).train(pairs)
        seen = [(incident.step, incident.action, incident.ranks, incident.dropped) for incident in guarded.incidents]
        assert seen == [(index // accumulate, "drop", [1], 1) for index in faults], seen
        assert guarded.state() == expected


def assert_skips_exactly(run, faults, ranks, count=9, **settings):
    pairs, accumulate = pairs_of(count, faults, ranks), settings.get("accumulate", 1)
    expected = run(**settings).train(without(pairs, faults, accumulate)).state()
    guarded = run(guard={}, **settings).train(pairs)
    assert guarded.state() == expected
    found = [(i.step, i.action, i.ranks, i.diagnosis.samples) for i in guarded.incidents]
    assert found == [(index // accumulate, "skip", list(ranks), [2]) for index in faults], found
    return guarded


@scenario()
def a_healthy_run_is_unchanged(run):
    expected = run(accumulate=2, clip=0.5).train(pairs_of(6)).state()
    assert run(guard={"on_fault": "rollback"}, accumulate=2, clip=0.5).train(pairs_of(6)).state() == expected


@scenario()
def faults_on_one_rank_are_skipped_and_named_on_both(run):
    guarded = assert_skips_exactly(run, {0: "input", 2: "buffer", 4: "forward", 8: "backward"}, [1], clip=0.5)
    assert guarded.incidents[-1].diagnosis.lineno == line_of("backward culprit")
    assert guarded.incidents[-1].diagnosis.module in ("net", "model.net", "module.net")


@scenario()
def a_fault_on_both_ranks(run):
    assert_skips_exactly(run, {1: "input"}, [0, 1], count=3)


@scenario()
def a_fault_in_a_middle_micro_batch(run):
    assert_skips_exactly(run, {1: "input", 7: "backward"}, [1], count=12, accumulate=3)


@scenario("lightning", "huggingface")
def a_fault_under_a_scaler(run):
    assert_skips_exactly(run, {2: "input"}, [0], count=6, precision="fp16", clip=0.5)


@scenario("huggingface")
def a_loss_that_gathers_metrics_is_replayed_on_one_rank(_):
    assert_skips_exactly(HuggingFaceGathering, {1: "input"}, [1], count=3)


@scenario()
def a_stop_reaches_both_ranks(run):
    expected, guarded = run().train(pairs_of(2)).state(), run(guard={"on_fault": "stop"})
    with pytest.raises(TrainingDiverged, match="on rank 1"):
        guarded.train(pairs_of(4, {2: "input"}))
    assert guarded.state() == expected


@scenario()
def damage_on_one_rank_rolls_both_back(run):
    pairs, options = pairs_of(18), {"on_fault": "rollback", "snapshot_every": 4, "rewarm_steps": 0}
    guarded = run(guard=options, make_optimizer=failing_at(15 if dist.get_rank() else -1)).train(pairs)
    state, (incident,) = guarded.state(), guarded.incidents
    assert (incident.step, incident.action, incident.ranks) == (15, "rollback", [1])
    assert state == run().train(pairs[: incident.restored_step] + pairs[16:]).state()


@scenario("lightning", "lightning-fsdp2", "huggingface")
def damage_on_one_rank_keeps_both_from_saving(run):
    guarded, folder = run(guard={}), f"damaged-{run.__name__}"

    def damage():
        if dist.get_rank():
            guarded.model.net.level.fill_(math.nan)

    with pytest.raises(TrainingDiverged, match="Nothing was saved"):
        guarded.train(pairs_of(2), [run.at_epoch_end(damage)], save_to=folder)
    assert not list(Path().glob(f"{folder}/*"))


@scenario("lightning", "lightning-fsdp2")
def a_checkpoint_inside_a_faulty_window_is_clean(run):
    def save(trainer, module, output, batch, index):
        trainer.save_checkpoint(f"{run.__name__}-{index}.ckpt")

    pairs = pairs_of(9, {3: "input"})  # not the first step: saving a sharded optimizer that has no state steps it
    expected = run(accumulate=3).train(without(pairs, [3], 3)).state()
    guarded = run(guard={}, accumulate=3).train(pairs, [LambdaCallback(on_train_batch_end=save)])
    assert guarded.state() == expected
    assert [(i.ranks, i.diagnosis.samples) for i in guarded.incidents] == [([1], [2])]
    assert all_finite(torch.load(f"{run.__name__}-3.ckpt")["state_dict"])


@scenario("lightning", "huggingface")
def both_ranks_resume_with_the_incidents(run):
    pairs, folder = pairs_of(3, {1: "input"}), f"saved-{run.__name__}"
    run(guard={}).train(pairs, save_to=folder)
    dist.barrier()
    resumed = run(guard={}).train(pairs, resume_from=folder, epochs=2)
    assert [(i.step, i.ranks) for i in resumed.incidents] == [(1, [1]), (4, [1])]


@scenario("lightning", "huggingface")
def a_gradient_check_leaves_ddp_working(run):
    class Used(Right):
        def __init__(self):
            super().__init__()
            self.net.gain.requires_grad_(False)

    check, expected = run.check_gradients("train"), run(make_model=Used).train(pairs_of(2), epochs=2).state()
    assert run(make_model=Used).train(pairs_of(2), [check], epochs=2).state() == expected
    assert [report.ok for _, report in check.reports] == [True, True]


def main():
    dist.init_process_group("gloo", timeout=PATIENCE)
    gc.freeze()  # or the collection in each `train` takes longer than the run
    run_scenarios(SCENARIOS)


if __name__ == "__main__":
    main()
