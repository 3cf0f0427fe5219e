"""Draws whole runs and their faults, and holds the guard to a reference run that never saw the bad batches.

`pytest tests/guard/test_fault_injection.py --faults 2000` is the long version.
"""

import math
import random
from contextlib import nullcontext
from dataclasses import dataclass, fields
from functools import partial
from itertools import count
from pathlib import Path

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

from surefoot import Guard, TrainingDiverged, all_finite, load_incidents, schedules
from tests.devices import to_device
from tests.guard.rigs import FAULTS, Rig, loss_fn, make_batch, without_samples


class Sequential(nn.Module):
    """Reads a sample's six features as three steps of two."""

    def __init__(self, layer):
        super().__init__()
        self.layer, self.out = layer, nn.Linear(6, 8)

    def forward(self, x):
        result = self.layer(x.view(-1, 3, 2))
        return self.out((result[0] if isinstance(result, tuple) else result).flatten(1))


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


FIRST_LAYERS = {
    "linear": lambda: nn.Linear(6, 8),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(6, 8)),
    "convolution": lambda: Sequential(nn.Sequential(nn.Conv1d(3, 3, 1), nn.BatchNorm1d(3, momentum=None))),
    "recurrent": lambda: Sequential(nn.GRU(2, 2, batch_first=True)),
    "attention": lambda: Sequential(nn.TransformerEncoderLayer(2, 1, 4, batch_first=True)),
    "checkpointed": lambda: Checkpointed(nn.Linear(6, 8), nn.Dropout(0.1), nn.Tanh()),
}
OPTIMIZERS = {
    name: partial(getattr(optim, name), lr=0.01)
    for name in ("Adadelta", "Adafactor", "Adagrad", "Adam", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop")
} | {
    "SGD": partial(optim.SGD, lr=0.01, momentum=0.9, weight_decay=0.01),
    "fused SGD": partial(optim.SGD, lr=0.01, momentum=0.9, fused=True),
    "foreach AdamW": partial(optim.AdamW, lr=0.01, amsgrad=True, foreach=True),
    "fused AdamW": partial(optim.AdamW, lr=0.01, fused=True),
}
SCHEDULERS = {
    "none": None,
    "step": partial(lr_scheduler.StepLR, step_size=2, gamma=0.9),
    "restarts": partial(lr_scheduler.CosineAnnealingWarmRestarts, T_0=4),
    "one cycle": partial(lr_scheduler.OneCycleLR, max_lr=0.02, total_steps=99, cycle_momentum=False),
    "sequence": lambda o: lr_scheduler.SequentialLR(o, [lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 3)], [4]),
    "warm-up": lambda o: schedules.Scheduler(o, schedules.WarmUp(schedules.Cosine(0.02, steps=20), steps=3)),
}
PRECISIONS = {
    "float32": {},
    "bfloat16 autocast": {"autocast": torch.bfloat16},
    "float16 with a scaler": {"autocast": torch.float16, "scale": 256.0},
}
PHASES = {"input": "input", "buffer": "input", "forward": "forward"}
SNAPSHOT_EVERY = 4


@dataclass
class Plan:
    layer: str
    optimizer: str
    scheduler: str
    precision: str
    accumulate: int
    clip: str | None
    policy: str
    replays: int
    directory: str | None
    #: The fault, or None, in each micro-batch of each step.
    steps: list[list[str | None]]
    #: What is overwritten in memory after those steps.
    damage: str | None

    @classmethod
    def draw(cls, seed):
        choose = (rng := random.Random(seed)).choice
        accumulate, rate = choose([1, 1, 2, 3]), choose([0.1, 0.3, 0.6])
        steps = [
            [choose(FAULTS) if rng.random() < rate / accumulate else None for _ in range(accumulate)]
            for _ in range(rng.randint(4, 16))
        ]
        parts = [choose(list(table)) for table in (FIRST_LAYERS, OPTIMIZERS, SCHEDULERS, PRECISIONS)]
        if parts[1] == "fused SGD" and "scaler" in parts[3]:
            parts[1] = "SGD"  # after an overflow in the first step, torch leaves the fused momentum uninitialised
        policy, directory = choose(["stop", "skip", "skip", "rollback", "rollback"]), choose([None, "ok", "blocked"])
        clip, replays, damage = choose([None, "norm", "value"]), choose([0, 2]), choose([None, "weight", "bias"])
        if clip == "value":  # which repairs an infinite gradient
            steps = [["backward" if fault == "infinite_gradient" else fault for fault in step] for step in steps]
        return cls(*parts, accumulate, clip, policy, replays, directory, steps, damage)

    def rig(self):
        def wrap(net):
            net.inp = FIRST_LAYERS[self.layer]()
            return net

        parts = OPTIMIZERS[self.optimizer], SCHEDULERS[self.scheduler], self.accumulate, self.clip
        return Rig(*parts, wrap=wrap, **PRECISIONS[self.precision])

    def faults_of(self, step):
        """With a scaler, a bad gradient after a good forward pass is a routine overflow."""
        routine = ("backward", "infinite_gradient") if "scaler" in self.precision else ()
        return [fault for fault in self.steps[step] if fault and fault not in routine]

    def faulty_steps(self):
        steps = [step for step in range(len(self.steps)) if self.faults_of(step)]
        return steps[:1] if self.policy == "stop" else steps

    def batches(self, steps):
        return [make_batch(10 * step + i, fault) for step in steps for i, fault in enumerate(self.steps[step])]

    def reference(self, until):
        return self.rig().train(self.batches(step for step in range(until) if not self.faults_of(step))).state()


#: A bias stays near zero and then gets its first real gradient, which looks like a change from outside.
SEEDS_WITH_A_TINY_BIAS = 121, 507, 589


def pytest_generate_tests(metafunc):
    seeds, left = [], metafunc.config.getoption("faults")
    for seed in count():
        seeds.append(seed)
        if (left := left - len(Plan.draw(seed).faulty_steps())) <= 0:
            break
    metafunc.parametrize("seed", sorted({*seeds, *SEEDS_WITH_A_TINY_BIAS}))


@pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")
def test_the_promises_hold(seed):
    plan = Plan.draw(seed)
    print(plan)
    faulty, total = plan.faulty_steps(), len(plan.steps)
    stops = plan.policy == "stop" and faulty
    expected = plan.reference(faulty[0] if stops else total)
    Path("blocked").touch()  # a file, so no incident can be saved under it
    limits = {"max_consecutive_skips": 99, "max_skip_share": 1, "snapshot_every": SNAPSHOT_EVERY}
    rig = plan.rig().guarded(on_fault=plan.policy, replays=plan.replays, directory=plan.directory, **limits)

    def check_clean(_):
        assert all_finite([rig.model, rig.optimizer])

    if stops:
        with pytest.raises(TrainingDiverged, match="The model is unchanged"):
            rig.train(plan.batches(range(total)), check_clean)
    else:
        rig.train(plan.batches(range(total)), check_clean)
    assert rig.state() == expected
    incidents = rig.guard.incidents
    assert [(i.step, i.action) for i in incidents] == [(step, "stop" if stops else "skip") for step in faulty]
    for incident in incidents[: plan.replays]:
        assert incident.diagnosis.phase == PHASES.get(plan.faults_of(incident.step)[0], "backward")
    if plan.directory == "ok" and faulty:
        assert [incident.step for incident in load_incidents("ok")] == faulty
    if plan.damage and not stops:
        check_damage(plan, rig)


@pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")
@pytest.mark.parametrize("watches", [True, False], ids=["watch", "one line"])
def test_dropping_equals_filtering_by_hand(seed, watches):
    plan = Plan.draw(seed)
    print(plan)
    faults = [fault for step in plan.steps for fault in step]
    if "scaler" in plan.precision:  # until a run has had a fault, bad gradients may be taken for an overflow
        first = next((index for index, fault in enumerate(faults) if fault), 0)
        faults[first] = "input"
    batches = [make_batch(index, fault) for index, fault in enumerate(faults)]
    bad = {index for index, fault in enumerate(faults) if fault}
    expected = plan.rig().train(without_samples(batches, bad)).state()
    rig = plan.rig()
    with Guard(rig.model, rig.optimizer, on_fault="skip", drop_samples=True, directory=None) as guard:
        rig.guard = guard if watches else None
        rig.train(batches)
    assert (guard.counts["skips"], guard.counts["dropped_samples"]) == (0, len(bad))
    assert rig.state() == expected


def check_damage(plan, rig):
    getattr(rig.model.head, plan.damage).data[1] = math.nan
    batches = [make_batch(999)] * plan.accumulate
    if plan.policy != "rollback":
        with pytest.raises(TrainingDiverged, match="The state is damaged"):
            rig.train(batches)
        return
    state = rig.train(batches).state()
    assert state == plan.reference(rig.guard.incidents[-1].restored_step)


class OneLineRig(Rig):
    """Passes its logits through a function that raises on NaN, and can scale a sample's loss."""

    def backward(self, batch):
        batch = to_device(batch)
        with torch.autocast(self.device, dtype=self.autocast, enabled=bool(self.autocast)):
            loss = loss_fn(self.model, batch)
        probabilities = (self.model.gain[0] * batch["logit"]).sigmoid()
        loss = loss + nn.functional.binary_cross_entropy(probabilities, torch.ones_like(probabilities))
        loss = loss + 0.01 * (self.model.gain[1] - batch["label"]).square().mean()
        self.scaler.scale(loss / self.accumulate).backward()


def one_line_batch(seed, fault):
    batch = make_batch(seed, fault if fault in FAULTS else None) | {"logit": torch.zeros(8), "label": torch.zeros(8)}
    if fault in ("error", "spike"):
        batch["logit" if fault == "error" else "label"][2] = math.nan if fault == "error" else 1e9
    return batch


@pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")
def test_the_promises_hold_with_one_line(seed):
    """Without dropout, since this guard is not handed the batch and so never rewinds the RNG state."""
    plan, rng = Plan.draw(seed), random.Random(seed)
    has_scaler, spikes_left = "scaler" in plan.precision, 0 if plan.clip else 3  # more would be part of the data
    for number, step in enumerate(plan.steps):
        if has_scaler:  # its overflows would hide a spike, and the guard's own count of faults
            step[:] = [None if fault in ("backward", "infinite_gradient") else fault for fault in step]
        if any(step) and rng.random() < 0.4:
            can_spike = spikes_left and not has_scaler and not all(map(any, plan.steps[:number]))
            step[:] = [rng.choice(["error", "spike"] if can_spike else ["error"]), *[None] * (len(step) - 1)]
            spikes_left -= step[0] == "spike"
    print(plan)

    def train(steps, guarded):
        base = plan.rig()
        rig = OneLineRig(*(getattr(base, field.name) for field in fields(base)))
        for module in rig.model.modules():
            if isinstance(module, (nn.Dropout, nn.MultiheadAttention)):
                module.p = module.dropout = 0.0
        limits = {"max_consecutive_skips": 99, "max_skip_share": 1, "replays": plan.replays}
        options = {"on_fault": "skip", "on_spike": "skip", "directory": None} | limits
        with Guard(rig.model, rig.optimizer, **options) if guarded else nullcontext() as guard:
            rig.train([one_line_batch(10 * n + i, fault) for n in steps for i, fault in enumerate(plan.steps[n])])
        return rig.state(), guard

    everything = range(len(plan.steps))
    state, guard = train(everything, guarded=True)
    assert state == train([number for number in everything if not any(plan.steps[number])], guarded=False)[0]
    skipped = [incident.step for incident in guard.incidents if incident.action == "skip"]
    assert skipped == [number for number in everything if any(plan.steps[number])]
