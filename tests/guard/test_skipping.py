"""A skipped step leaves the run exactly as if it had never seen the batch."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

from surefoot import Guard, TrainingDiverged, all_finite
from tests.guard.rigs import FAULTS, Rig, loss_fn, make_batches, seed_everything, state_of, without

DENSE = [
    "ASGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
]
OPTIMIZERS = {name: getattr(optim, name) for name in DENSE} | {
    "SGD": partial(optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1),
    "foreach AdamW": partial(optim.AdamW, foreach=True),
    "fused AdamW": partial(optim.AdamW, fused=True),
    "fused SGD": partial(optim.SGD, lr=0.1, momentum=0.9, fused=True),
    "tensor rate": lambda parameters: optim.Adam(parameters, lr=torch.tensor(0.01)),
}


def assert_skips_exactly(faults, count=8, guard=None, **settings):
    batches = make_batches(count, faults)
    accumulate = settings.get("accumulate", 1)
    expected = Rig(**settings).train(without(batches, faults, accumulate)).state()
    rig = Rig(**settings).guarded(**guard or {}).train(batches)
    assert rig.state() == expected
    steps = sorted({index // accumulate for index in faults})
    assert [(incident.step, incident.action) for incident in rig.guard.incidents] == [(s, "skip") for s in steps]
    return rig


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("faults", [{}, {0: "input", 3: "backward", 4: "forward"}], ids=["healthy", "faulty"])
def test_every_dense_optimizer(name, faults):
    assert_skips_exactly(faults, make_optimizer=OPTIMIZERS[name], guard={"replays": 1})


def test_the_first_of_two_faults_in_a_window_is_explained():
    rig = Rig(accumulate=3).guarded().train(make_batches(3, {0: "backward", 1: "forward"}))
    assert [incident.diagnosis.phase for incident in rig.guard.incidents] == ["backward"]


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("clip", [None, "norm", "value"])
def test_every_fault_with_clipping(fault, clip):
    if (fault, clip) != ("infinite_gradient", "value"):
        assert_skips_exactly({2: fault}, clip=clip)
        return
    batches = make_batches(8, {2: fault})
    rig = Rig(clip=clip).guarded().train(batches)
    assert rig.state() == Rig(clip=clip).train(batches).state()
    assert [(i.step, i.action, i.diagnosis.op) for i in rig.guard.incidents] == [(2, "warn", "SqrtBackward0")]


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("place", [3, 4, 5])
def test_accumulation_drops_the_whole_window_and_blames_the_right_micro_batch(fault, place):
    rig = assert_skips_exactly({place: fault}, count=9, accumulate=3)
    assert rig.guard.incidents[0].diagnosis.reproduced


@pytest.mark.parametrize("fault", ["input", "backward", "buffer"])
def test_without_observe(fault):
    assert_skips_exactly({2: fault}, observe=False, autocast=torch.bfloat16)


@pytest.mark.parametrize(
    "make_scheduler",
    [
        lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=20),
        lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 3),
        lambda o: lr_scheduler.LambdaLR(o, lambda n: 1 / (1 + n)),
        lambda o: lr_scheduler.MultiStepLR(o, [3, 4]),
        lambda o: lr_scheduler.SequentialLR(o, [lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 1)], [3]),
    ],
)
def test_schedulers_are_held(make_scheduler):
    assert_skips_exactly({2: "input"}, make_scheduler=make_scheduler)


@pytest.mark.parametrize("fault", FAULTS)
def test_the_model_is_clean_once_the_step_has_returned(fault):
    rig = Rig().guarded()
    clean = []
    rig.train(make_batches(3, {1: fault}), lambda _: clean.append(all_finite([rig.model, rig.optimizer])))
    assert clean == [True] * 3


@pytest.mark.parametrize("optimizer", [optim.SparseAdam, optim.Adagrad, optim.SGD])
def test_sparse_gradients(optimizer):
    def train(scales, guarded):
        seed_everything()
        model = nn.Embedding(20, 3, sparse=True)
        stepper = optimizer(model.parameters(), lr=0.1)
        guard = Guard(model, stepper, on_fault="skip", directory=None) if guarded else None
        for scale in guard.watch(scales) if guard else scales:
            stepper.zero_grad()
            (model(torch.tensor([1, 4, 4])) * scale).square().sum().backward()
            stepper.step()
        return state_of(model, stepper)

    assert train([1.0, float("nan"), 2.0], guarded=True) == train([1.0, 2.0], guarded=False)


@pytest.mark.parametrize(
    "make_optimizer", [optim.Adam, partial(optim.LBFGS, max_iter=4, line_search_fn="strong_wolfe")]
)
@pytest.mark.parametrize("failing_call", [1, 3])
def test_closures(make_optimizer, failing_call):
    def train(batches, guarded):
        rig = Rig(make_optimizer, None, wrap=nn.Module.eval)
        guard = rig.guarded().guard if guarded else None
        for batch in guard.watch(batches) if guard else batches:
            calls = []

            def closure(batch=batch, calls=calls):
                rig.optimizer.zero_grad()
                calls.append(batch.get("fails_at") == len(calls) + 1)
                loss = loss_fn(rig.model, batch) * (float("nan") if calls[-1] else 1)
                loss.backward()
                return loss

            rig.optimizer.step(closure)
        return rig.state()

    batches = make_batches(3)
    batches[1]["fails_at"] = failing_call if make_optimizer is not optim.Adam else 1
    assert train(batches, guarded=True) == train(batches[::2], guarded=False)


def train_gan(batches, guarded):
    seed_everything()
    generator = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Linear(4, 6))
    critic = nn.utils.parametrizations.spectral_norm(nn.Linear(6, 1))
    optimizers = [optim.Adam(generator.parameters()), optim.Adam(critic.parameters())]
    models = {"generator": generator, "critic": critic}
    guard = Guard(models, optimizers, on_fault="skip", directory=None) if guarded else None
    for batch in guard.watch(batches) if guard else batches:
        fake = generator(torch.randn(8, 2))
        optimizers[1].zero_grad()
        (F.softplus(-critic(batch["x"])) + F.softplus(critic(fake.detach()))).mean().backward()
        optimizers[1].step()
        optimizers[0].zero_grad()
        (F.softplus(-critic(fake)).squeeze() * batch["weight"].log()).mean().backward()
        optimizers[0].step()
    return state_of(generator, critic, *optimizers), guard


@pytest.mark.parametrize("faults", [{}, {0: "forward"}, {2: "input", 4: "forward"}])
def test_a_gan_loses_both_updates_whichever_loss_fails(faults):
    batches = make_batches(6, faults)
    state, guard = train_gan(batches, guarded=True)
    assert state == train_gan(without(batches, faults), guarded=False)[0]
    assert [incident.diagnosis.phase for incident in guard.incidents] == list(faults.values())


@pytest.mark.skipif(not hasattr(optim, "Muon"), reason="this torch has no Muon")
def test_muon_beside_adamw():
    def train(batches, guarded):
        rig = Rig(lambda parameters: optim.AdamW(p for p in parameters if p.dim() != 2), None)
        both = [optim.Muon([p for p in rig.model.parameters() if p.dim() == 2]), rig.optimizer]
        guard = Guard(rig.model, both, on_fault="skip", directory=None) if guarded else None
        for batch in guard.watch(batches) if guard else batches:
            rig.model.zero_grad()
            loss_fn(rig.model, batch).backward()
            for optimizer in both:
                optimizer.step()
        return state_of(rig.model, *both)

    batches = make_batches(4, {2: "backward"})  # the NaN is only in a gradient of the second optimizer
    assert train(batches, guarded=True) == train(without(batches, [2]), guarded=False)


def test_an_optimizer_whose_step_calls_its_parents():
    class Counting(optim.AdamW):
        def step(self, closure=None):
            return super().step(closure)

    optim.AdamW(nn.Linear(1, 1).parameters())  # from now on the parent's step runs the hooks too
    assert assert_skips_exactly({2: "input"}, make_optimizer=Counting).guard.counts["steps"] == 8


def test_reentrant_checkpointing_does_not_hide_a_clipped_infinity():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2))
    optimizer = optim.SGD(model.parameters(), lr=0.1)
    guard = Guard(model, optimizer, on_fault="skip", directory=None, replays=0)
    for floor in guard.watch([1.0, 0.0]):
        optimizer.zero_grad()
        edge = (model[0].weight - model[0].weight.detach() + floor).sqrt()
        checkpoint(model[1], edge, use_reentrant=True).sum().backward()
        nn.utils.clip_grad_value_(model.parameters(), 1)
        optimizer.step()
    assert [incident.step for incident in guard.incidents] == [1]


class TestGradScaler:
    @pytest.fixture(params=["AdamW", "fused AdamW"])
    def settings(self, request):
        return {"make_optimizer": OPTIMIZERS[request.param], "autocast": torch.float16}

    @pytest.mark.parametrize("clip", [None, "norm"])
    @pytest.mark.filterwarnings("ignore:Detected call of")
    def test_routine_overflows_are_no_fault(self, settings, clip):
        rig = assert_skips_exactly({}, count=16, scale=2.0**22, clip=clip, **settings)
        assert rig.scaler.get_scale() < 2.0**22

    @pytest.mark.parametrize("fault", ["input", "forward", "buffer"])
    @pytest.mark.parametrize("observe", [True, False])
    @pytest.mark.parametrize("accumulate", [1, 2])
    def test_a_bad_forward_pass_is_skipped_and_leaves_the_scale(self, settings, fault, observe, accumulate):
        assert_skips_exactly({2: fault}, scale=8.0, observe=observe, accumulate=accumulate, **settings)

    @pytest.mark.filterwarnings("ignore:Detected call of")
    def test_a_collapsing_scale_is_a_fault(self, settings):
        rig = Rig(scale=16.0, **settings).guarded(on_fault="stop")
        with pytest.raises(TrainingDiverged, match="the loss scale has collapsed to 1 ") as caught:
            rig.train(make_batches(9, dict.fromkeys(range(9), "backward")))
        assert (caught.value.incident.step, caught.value.incident.diagnosis.op) == (4, "SqrtBackward0")

    def test_the_scaler_can_still_be_copied_and_is_given_back(self):
        rig = Rig(scale=8.0).guarded().train(make_batches(1))
        for twin in (copy.deepcopy(rig.scaler), pickle.loads(pickle.dumps(rig.scaler))):
            assert twin.scale(torch.ones(())) == 8
        rig.guard.close()
        assert "step" not in vars(rig.scaler)
