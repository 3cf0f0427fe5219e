"""Runs the contract on DeepSpeed and FSDP1, on both ranks under torchrun.

The frameworks allow these engines on GPUs only, so each class first gets its framework past that check.
"""

import gc
import math
import os
from contextlib import nullcontext
from functools import partial
from itertools import product

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin, DistributedType, FullyShardedDataParallelPlugin, PartialState
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, FSDPStrategy
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import lambda_auto_wrap_policy
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from transformers import GPT2Config, GPT2LMHeadModel
from transformers.models.gpt2.modeling_gpt2 import GPT2Block

import surefoot
from surefoot import TrainingDiverged
from tests.distributed.launching import run_scenarios
from tests.guard.rigs import plain, state_of, without
from tests.integrations import ranks
from tests.integrations.entry_points import Module, Run, as_loader, forget_accelerate
from tests.integrations.ranks import PATIENCE, pairs_of

CPU = torch.device("cpu")
HALF = {"fp16": torch.float16, "bf16": torch.bfloat16}


def is_layer(module):
    """An output layer without a bias shares its weight, so FSDP1 must leave it to the root."""
    return isinstance(module, GPT2Block) or (isinstance(module, nn.Linear) and module.bias is not None)


EACH_LAYER = partial(lambda_auto_wrap_policy, lambda_fn=is_layer)


def zero_config(run, **more):
    buckets = {"reduce_bucket_size": 100, "allgather_bucket_size": 100}
    if run.stage == 3:  # so that some parameters stay gathered, and others do not
        buckets = {"reduce_bucket_size": 100, "stage3_param_persistence_threshold": 10}
    fp16 = {"enabled": True, "initial_scale_power": int(math.log2(run.scale)), "hysteresis": 1, "loss_scale_window": 3}
    precision = {None: {}, "bf16": {"bf16": {"enabled": True}}, "fp16": {"fp16": fp16}}[run.precision]
    return precision | {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": run.clip or 0.0,
        "zero_optimization": {"stage": run.stage, **buckets},
        "zero_allow_untested_optimizer": True,
        **more,
    }


class Sharded:
    """Compares this rank's shards, since `state_dict` has no weights under ZeRO 3."""

    stage = None

    def __post_init__(self):
        super().__post_init__()
        self.scaler = None

    def state(self):
        weights = [getattr(p, "ds_tensor", p).detach().float() for p in self.model.parameters()]
        buffers, moments = [buffer.float() for buffer in self.model.buffers()], list(self.optimizer.state.values())
        return state_of(self.scheduler) | plain({"weights": weights, "buffers": buffers, "moments": moments})

    def remake_optimizer(self, model):
        """FSDP1 replaces the parameters."""
        self.optimizer = self.make_optimizer(list(model.parameters()))
        self.scheduler = type(self.scheduler)(self.optimizer, 0.99)

    def fsdp(self, model, **settings):
        return FullyShardedDataParallel(model, device_id=CPU, auto_wrap_policy=EACH_LAYER, **settings)

    def guard_with_one_line(self, model, optimizer):
        self.guarded = None if self.options is None else surefoot.Guard(model, optimizer, **self.options)

    def own(self, pairs):
        batches = [pair[dist.get_rank()] for pair in pairs]
        if self.precision:
            batches = [batch | {"x": batch["x"].to(HALF[self.precision])} for batch in batches]
        return self.guarded.watch(batches) if self.guarded else batches


class DirectZero(Sharded, Run):
    def initialize(self, **more):
        import deepspeed

        self.model.to(HALF.get(self.precision, torch.float32))  # DeepSpeed would leave the buffers in float32
        config = zero_config(self, gradient_accumulation_steps=self.accumulate) | more
        parts = {"model": self.model, "optimizer": self.optimizer, "lr_scheduler": self.scheduler}
        self.engine, optimizer, *_ = deepspeed.initialize(config=config, **parts)
        self.guard_with_one_line(self.engine, optimizer)

    def train(self, pairs):
        self.initialize()
        for batch in self.own(pairs):
            self.engine.backward(self.engine(**batch)["loss"])
            self.engine.step()
        return self


class DirectFsdp(Sharded, Run):
    use_orig_params = True

    def train(self, pairs):
        model = self.fsdp(self.model, use_orig_params=self.use_orig_params)
        self.remake_optimizer(model)
        self.guard_with_one_line(model, self.optimizer)
        for index, batch in enumerate(self.own(pairs)):
            updates = (index + 1) % self.accumulate == 0
            with nullcontext() if updates else model.no_sync():
                (model(**batch)["loss"] / self.accumulate).backward()
            if updates:
                model.clip_grad_norm_(self.clip or math.inf)
                self.optimizer.step()
                self.optimizer.zero_grad()
                self.scheduler.step()
        return self


class DirectFlatFsdp(DirectFsdp):
    use_orig_params = False


def use_engine(accelerator, run):
    """Do on the CPU what Accelerate does on GPUs only."""
    state = accelerator.state
    if run.stage:
        plugin = DeepSpeedPlugin(hf_ds_config=zero_config(run, gradient_accumulation_steps=run.accumulate))
        plugin.select(_from_accelerator_state=True)
        state.distributed_type, state.deepspeed_plugins = DistributedType.DEEPSPEED, plugin
        accelerator.deepspeed_engine_wrapped = None
    else:
        state.fsdp_plugin = FullyShardedDataParallelPlugin(fsdp_version=1, use_orig_params=True)
        state.distributed_type, state.fsdp_plugin.auto_wrap_policy = DistributedType.FSDP, EACH_LAYER
        state.device = PartialState().device = CPU  # and not cpu:0
    PartialState().distributed_type = state.distributed_type


class WithAccelerate(Sharded, Run):
    def train(self, pairs):
        forget_accelerate()
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=self.accumulate)
        accelerator.step_scheduler_with_optimizer = not self.stage or accelerator.step_scheduler_with_optimizer
        use_engine(accelerator, self)
        loader = as_loader([batch for pair in pairs for batch in pair])
        model, optimizer, scheduler, loader = accelerator.prepare(self.model, self.optimizer, self.scheduler, loader)
        guard = self.make_guard(model, optimizer, scheduler)
        for batch in guard.watch(loader) if guard else loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch)["loss"])
                if self.clip and accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), self.clip)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        return self


class WithHuggingFace(Sharded, ranks.HuggingFaceDdp):
    def build(self, *args, **kwargs):
        trainer = super().build(*args, **kwargs).trainer
        use_engine(trainer.accelerator, self)
        trainer.is_deepspeed_enabled, trainer.is_fsdp_enabled = bool(self.stage), not self.stage
        # With either engine the Trainer insists on making the optimizer and the scheduler itself.
        trainer.optimizer = trainer.lr_scheduler = None
        trainer.create_optimizer = partial(self.hand_over, "optimizer", "optimizer")
        trainer.create_scheduler = partial(self.hand_over, "lr_scheduler", "scheduler")
        if self.stage:
            from deepspeed import DeepSpeedEngine
            from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig

            plugin, self.wrapper = trainer.accelerator.state.deepspeed_plugin, DeepSpeedEngine
            plugin.hf_ds_config = HfTrainerDeepSpeedConfig(plugin.hf_ds_config.config)
            plugin.deepspeed_config = plugin.hf_ds_config.config
            plugin.hf_ds_config.trainer_config_process(trainer.args)
        else:
            self.wrapper = FullyShardedDataParallel
        return self

    def hand_over(self, attribute, own, *args, **kwargs):
        if getattr(self.trainer, attribute) is None:
            setattr(self.trainer, attribute, getattr(self, own))
        return getattr(self.trainer, attribute)


class DeepSpeedOnCpu(DeepSpeedStrategy):
    setup_environment = DDPStrategy.setup_environment

    def setup_distributed(self):
        self.set_world_ranks()

    def _setup_model_and_optimizer(self, model, optimizer, lr_scheduler=None):
        import deepspeed

        return deepspeed.initialize(config=self.config, model=model, optimizer=optimizer, lr_scheduler=lr_scheduler)[:2]


class FsdpOnCpu(FSDPStrategy):
    def _setup_model(self, model):
        return FullyShardedDataParallel(model, device_id=CPU, **self.kwargs)


class RemakingModule(Module):
    def configure_optimizers(self):
        self.run.remake_optimizer(self)
        return super().configure_optimizers()


class WithLightning(Sharded, ranks.LightningDdp):
    module_class = RemakingModule

    def build(self, *args, **settings):
        """Lightning cannot clip FSDP1's gradients by norm."""
        return super().build(*args, **settings, gradient_clip_algorithm="norm" if self.stage else "value")

    def strategy(self):
        if self.stage:
            return DeepSpeedOnCpu(config=zero_config(self))
        return FsdpOnCpu(auto_wrap_policy=EACH_LAYER, process_group_backend="gloo", timeout=PATIENCE)


def at_stage(run, stage):
    return type(f"{run.__name__}{stage}", (run,), {"stage": stage})


FRAMEWORKS = {"accelerate": WithAccelerate, "huggingface": WithHuggingFace, "lightning": WithLightning}
RUNS = {f"direct-zero{stage}": at_stage(DirectZero, stage) for stage in (1, 2, 3)}
RUNS |= {"direct-fsdp1": DirectFsdp, "direct-fsdp1-flat": DirectFlatFsdp}
RUNS |= {f"{name}-zero{stage}": at_stage(FRAMEWORKS[name], stage) for name, stage in product(FRAMEWORKS, (1, 2, 3))}
RUNS |= {f"{name}-fsdp1": run for name, run in FRAMEWORKS.items()}
SCENARIOS = {}


def scenario(*words):
    """Register a scenario for the runs whose names hold one of these words, or for all."""

    def register(function):
        names = [name for name in RUNS if not words or any(word in name for word in words)]
        SCENARIOS.update({f"{function.__name__}[{name}]": (function, RUNS[name]) for name in names})

    return register


for shared in (
    ranks.a_healthy_run_is_unchanged,
    ranks.faults_on_one_rank_are_skipped_and_named_on_both,
    ranks.a_fault_in_a_middle_micro_batch,
    ranks.a_stop_reaches_both_ranks,
):
    scenario()(shared)


scenario("zero1", "zero2")(ranks.bad_samples_are_dropped_on_their_rank)


@scenario("zero3", "fsdp1")
def after_a_first_fault_a_bad_micro_batch_is_dropped_whole(run):
    guarded = run(guard={"drop_samples": True}, accumulate=2).train(pairs_of(8, {1: "input", 4: "forward"}))
    assert [(incident.step, incident.action) for incident in guarded.incidents] == [(0, "skip"), (2, "drop")]
    assert "without 1 of its 4 micro-batches" in guarded.incidents[1].message
    assert surefoot.all_finite(list(guarded.state().values()))


scenario("lightning", "huggingface")(ranks.damage_on_one_rank_keeps_both_from_saving)
# On the CPU, FSDP1 crashes the process as it saves, also without a guard.
scenario("lightning-zero", "huggingface-zero")(ranks.both_ranks_resume_with_the_incidents)


@scenario(*FRAMEWORKS)
def a_framework_names_the_row_of_a_fault_and_skips_a_spike(run):
    pairs = [[{key: value[:1] for key, value in row.items()} for row in pair] for pair in pairs_of(10)]
    pairs[2][1]["weight"][0], pairs[8][1]["weight"][0] = math.nan, 1e-9
    expected = run(make_model=Language).train(without(pairs, [2, 8])).state()
    guarded = run(guard={"on_spike": "skip"}, make_model=Language).train(pairs)
    assert guarded.state() == expected
    fault, spike = guarded.guarded.incidents
    assert fault.diagnosis.dataset_indices == [2 if issubclass(run, WithLightning) else 5], fault
    assert (spike.step, spike.kind, spike.action, spike.ranks) == (8, "spike", "skip", [1])


class Language(nn.Module):
    """GPT-2 with tied weights and activation checkpointing."""

    def __init__(self):
        super().__init__()
        self.gpt = GPT2LMHeadModel(GPT2Config(vocab_size=20, n_positions=8, n_embd=8, n_layer=2, n_head=2))
        self.gpt.gradient_checkpointing_enable({"use_reentrant": False})

    def forward(self, x, y, weight, **_):
        tokens = x.mul(5).abs().long().clamp(max=19)
        logits = self.gpt(tokens, use_cache=False).logits[:, -1]
        return {"loss": (nn.functional.cross_entropy(logits, y, reduction="none") / weight).mean()}


@scenario("huggingface")
def a_transformer_is_skipped_exactly(run):
    guarded = ranks.assert_skips_exactly(run, {2: "forward"}, [1], count=6, make_model=Language, accumulate=2, clip=0.5)
    assert "/ weight" in guarded.incidents[0].diagnosis.source


@scenario()
def damage_on_one_rank_rolls_both_back(run):
    def make_optimizer(parameters):
        optimizer, updates = torch.optim.AdamW(parameters, lr=0.01), iter(range(1000))

        def ruin(*_):
            if next(updates) == 15 and dist.get_rank():
                max(optimizer.param_groups[0]["params"], key=torch.numel).data[0] = math.nan

        optimizer.register_step_post_hook(ruin)
        return optimizer

    pairs, options = pairs_of(18), {"on_fault": "rollback", "snapshot_every": 4, "rewarm_steps": 0}
    guarded = run(guard=options, make_optimizer=make_optimizer).train(pairs)
    state, (incident,) = guarded.state(), guarded.incidents
    assert (incident.step, incident.action) == (15, "rollback")
    assert state == run().train(pairs[: incident.restored_step] + pairs[16:]).state()


@scenario("direct-zero")
def half_precision_is_skipped_exactly(run):
    for precision in ("bf16", "fp16"):
        ranks.assert_skips_exactly(run, {2: "input", 5: "forward"}, [1], precision=precision, clip=0.5)


@scenario("direct-zero")
def an_overflow_at_a_high_loss_scale_is_left_to_deepspeed(run):
    settings = {"precision": "fp16", "scale": 2.0**20}
    expected = run(**settings).train(pairs_of(8)).state()
    guarded = run(guard={}, **settings).train(pairs_of(8))
    assert guarded.engine.skipped_steps > 0
    assert (guarded.state(), guarded.incidents) == (expected, [])


@scenario("direct-zero")
def a_loss_scale_that_collapses_is_a_fault(run):
    guarded = run(guard={"on_fault": "stop"}, precision="fp16", scale=4.0)
    with pytest.raises(TrainingDiverged, match="on rank 1, the loss scale has collapsed to 1"):
        guarded.train(pairs_of(8, dict.fromkeys(range(8), "backward")))


@scenario("direct-zero2", "direct-zero3")
def an_offloaded_optimizer_is_skipped_exactly(run):
    class Offloaded(run):
        def initialize(self):
            offload = {"stage": run.stage, "reduce_bucket_size": 100, "offload_optimizer": {"device": "cpu"}}
            super().initialize(zero_optimization=offload, zero_force_ds_cpu_optimizer=False)

    ranks.assert_skips_exactly(Offloaded, {1: "input", 4: "backward"}, [1], accumulate=2)


@scenario("direct")
def a_killed_run_resumes_from_snapshots_on_disk(run):
    options = {"on_fault": "rollback", "snapshot_every": 4, "snapshot_directory": f"snapshots-{run.__name__}"}
    expected = run().train(pairs_of(7)).state()
    run(guard=options).train(pairs_of(6))

    class Resumed(run):
        def own(self, pairs):
            return super().own(pairs[self.guarded.restore_latest() :])

    assert Resumed(guard=options).train(pairs_of(7)).state() == expected


def train_a_script(run, rows, guard):
    """A loop over a loader that only builds the guard. Returns this rank's weights, and what `guard` returns."""
    torch.manual_seed(0)
    parts = run(make_model=lambda: nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)))
    if run.stage:
        parts.initialize()
        model, backward, step = parts.engine, parts.engine.backward, parts.engine.step
    else:
        model = parts.fsdp(parts.model, use_orig_params=run.use_orig_params)
        parts.remake_optimizer(model)
        backward, step = torch.Tensor.backward, lambda: (parts.optimizer.step(), parts.optimizer.zero_grad())
    guarded, dataset = guard(model, parts.optimizer), TensorDataset(rows[:, :4], rows[:, 4:])
    for x, y in DataLoader(dataset, 4, sampler=DistributedSampler(dataset, shuffle=False)):
        backward(nn.functional.mse_loss(model(x), y))
        step()
    return {key: value for key, value in parts.state().items() if "weights" in str(key)}, guarded


@scenario("direct")
def one_line_names_the_row_of_a_fault_and_skips_a_spike(run):
    rows = torch.randn(80, 5, generator=torch.Generator().manual_seed(0))
    expected, _ = train_a_script(run, torch.cat([rows[:16], rows[24:56], rows[64:]]), lambda *_: None)
    rows[19, 0], rows[61, 4] = math.nan, 1e9
    options = {"on_fault": "skip", "on_spike": "skip", "directory": f"incidents-{run.__name__}"}
    weights, guard = train_a_script(run, rows, partial(surefoot.Guard, **options))
    assert weights == expected
    seen = [(i.step, i.kind, i.action, i.ranks, i.diagnosis.dataset_indices) for i in guard.incidents]
    spike_rows = [61] if run.stage in (1, 2) else None
    assert seen == [(2, "fault", "skip", [1], [19]), (7, "spike", "skip", [1], spike_rows)], seen
    dist.barrier()
    assert [incident.step for incident in surefoot.load_incidents(options["directory"])] == [2, 7]


@scenario("direct")
def auto_finds_the_engine(run):
    rows = torch.randn(32, 5, generator=torch.Generator().manual_seed(0))
    expected, _ = train_a_script(run, torch.cat([rows[:16], rows[24:]]), lambda *_: None)
    rows[19, 0] = math.nan
    with surefoot.auto(directory=None, drop_samples=False) as session:
        weights, _ = train_a_script(run, rows, lambda *_: None)
        assert "Bad dataset rows: row 19, once." in str(session)
    assert weights == expected


@scenario("direct-zero1")
def other_uses_of_deepspeed_are_refused_by_name(run):
    with pytest.raises(ValueError, match="uses DeepSpeed without ZeRO"):
        run(guard={}).initialize(zero_optimization={"stage": 0})
    with pytest.raises(ValueError, match="uses DeepSpeed's BF16_Optimizer"):
        run(guard={}, precision="bf16").initialize(data_types={"grad_accum_dtype": "fp32"})
    driven = run(guard={})
    driven.initialize()
    with pytest.raises(ValueError, match="cannot drive a DeepSpeed engine"):
        driven.guarded.step(pairs_of(1)[0][0], driven.loss)
    early = run()
    with pytest.raises(ValueError, match=r"after deepspeed\.initialize"), surefoot.Guard(early.model, early.optimizer):
        early.train(pairs_of(1))


def main():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed
    from deepspeed.accelerator import get_accelerator

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it takes minutes to compile, and gloo will do
    type(get_accelerator()).is_fp16_supported = lambda _: True  # the CPU is only slow at it
    deepspeed.init_distributed("gloo", timeout=PATIENCE)
    gc.freeze()
    run_scenarios(SCENARIOS)


if __name__ == "__main__":
    main()
