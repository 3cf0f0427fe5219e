"""Small training runs with one thing wrong, or with one thing that only looks wrong."""

import copy
from contextlib import nullcontext

import torch
from torch import nn
from torch.nn import functional as F

import surefoot


class Run:
    """A classifier on noisy clusters. A scenario overrides only the part that it is about."""

    steps, lr = 160, 3e-3

    def __init__(self, seed=0):
        torch.manual_seed(seed)
        self.centres = torch.randn(6, 12)
        self.model = self.build()
        self.optimizer = self.make_optimizer()

    def build(self):
        return nn.Sequential(nn.Linear(12, 24), nn.ReLU(), nn.Linear(24, 24), nn.ReLU(), nn.Linear(24, 6))

    def make_optimizer(self):
        return torch.optim.Adam(self.model.parameters(), lr=self.lr)

    def batch(self, step):
        labels = torch.randint(6, (32,))
        return self.centres[labels] + torch.randn(32, 12), labels

    def before(self, step):
        """Do what a callback or a schedule would."""

    def loss(self, x, y):
        return F.cross_entropy(self.model(x), y)

    def update(self, loss):
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()

    def set_lr(self, lr):
        for group in self.optimizer.param_groups:
            group["lr"] = lr

    def step(self, step):
        self.before(step)
        self.update(self.loss(*self.batches[step]))

    def train(self, *, guarded=True, until_cause=False, **options):
        """Return the incidents that a user is told of."""
        self.batches = [self.batch(step) for step in range(self.steps)]
        options = {"on_fault": "skip", "directory": None, **options}
        guard = surefoot.Guard(self.model, self.optimizer, **options) if guarded else None
        with guard or nullcontext():
            for step in range(self.steps):
                self.step(step)
                if until_cause and any(incident.root_cause for incident in guard.incidents):
                    break
        return [incident for incident in guard.incidents if incident.action != "record"] if guard else []


class Regression(Run):
    lr = 0.03

    def make_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), lr=self.lr, momentum=0.9)

    def batch(self, step):
        x = torch.randn(32, 12)
        return x, (x @ self.centres.T / 3).tanh() + 0.1 * torch.randn(32, 6)

    def loss(self, x, y):
        return F.mse_loss(self.model(x), y)


class Half(Run):
    def loss(self, x, y):
        with torch.autocast("cpu", torch.float16):
            return F.cross_entropy(self.model(x).float(), y)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def around(function):
    return nn.Sequential(nn.Linear(12, 24), Apply(function), nn.Linear(24, 6))


BROKEN, HEALTHY = {}, {}


def broken(kind, *names):
    """Register a run whose first cause has this kind, and starts in one of these places."""
    return lambda run: BROKEN.setdefault(run.__name__, (run, kind, names))[0]


def healthy(run):
    return HEALTHY.setdefault(run.__name__, run)


healthy(Run), healthy(Regression), healthy(Half)


@broken("learning_rate")
class TooFastFromTheStart(Regression):
    lr = 3.0


@broken("learning_rate")
class PlainSgdTooFast(Regression):
    def make_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), lr=8.0)


@broken("learning_rate")
class RmsPropTooFast(Regression):
    def make_optimizer(self):
        return torch.optim.RMSprop(self.model.parameters(), lr=0.5)


@broken("learning_rate")
class RateJumps(Run):
    def before(self, step):
        self.set_lr(0.6 if step >= 90 else self.lr)


@broken("learning_rate")
class WarmUpNeverEnds(Regression):
    steps = 260

    def before(self, step):
        self.set_lr(0.01 * 1.025**step)


@broken("bad_data")
class NanInput(Run):
    def batch(self, step):
        x, y = super().batch(step)
        x[3, 1] = torch.nan if step == 40 else x[3, 1]
        return x, y


@broken("bad_data")
class Outlier(Regression):
    def batch(self, step):
        x, y = super().batch(step)
        y[3, 1] = 1e5 if step == 70 else y[3, 1]
        return x, y


@broken("bad_data")
class ShuffledLabels(Run):
    def batch(self, step):
        x, y = super().batch(step)
        return x, y[torch.randperm(32)] if step >= 100 else y


@broken("bad_data")
class WrongUnit(Regression):
    def batch(self, step):
        x, y = super().batch(step)
        return x * (255 if step >= 80 else 1), y


@broken("unsafe_op")
class RootOfZero(Run):
    def batch(self, step):
        x, y = super().batch(step)
        x[1] = x[0] if step == 30 else x[1]
        return x, y

    def loss(self, x, y):
        out = self.model(x)
        return F.cross_entropy(out, y) + 0.01 * (out[0] - out[1]).square().sum().sqrt()


@broken("unsafe_op")
class RawVariance(Regression):
    def build(self):
        model = super().build()
        model.variance = nn.Parameter(torch.tensor(0.3))
        return model

    def make_optimizer(self):
        return torch.optim.Adam(self.model.parameters(), lr=0.01)

    def loss(self, x, y):
        return super().loss(x, y) + 0.1 * self.model.variance.sqrt()


@broken("weights_changed", "2")
class LayerReset(Run):
    def before(self, step):
        if step == 110:
            self.model[2].reset_parameters()


@broken("weights_changed", "4")
class OneHugeWeight(Regression):
    def before(self, step):
        if step == 60:
            self.model[4].weight.data[2, 5] = 1e36


@broken("weights_changed", "4")
class RowsShuffled(Run):
    """The norm stays the same."""

    def before(self, step):
        if step == 110:
            self.model[4].weight.data = self.model[4].weight.data.flip(0)


class Resumed(Regression):
    lr = 3e-3

    def make_optimizer(self):
        self.optimizer = self.new_optimizer()
        for step in range(120):
            self.update(self.loss(*self.batch(step)))
        state, optimizer = copy.deepcopy(self.optimizer.state_dict()), self.new_optimizer()
        for saved in state["state"].values():
            self.spoil(saved)
        optimizer.load_state_dict(state)
        optimizer.zero_grad()
        return optimizer

    def new_optimizer(self):
        return torch.optim.Adam(self.model.parameters(), lr=self.lr)

    def spoil(self, state):
        pass


healthy(Resumed)


@broken("optimizer_state")
class StaleMomentum(Resumed):
    def new_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), lr=0.03, momentum=0.9)

    def spoil(self, state):
        state["momentum_buffer"] = 10 * torch.randn_like(state["momentum_buffer"])


@broken("optimizer_state")
class SecondMomentLost(Resumed):
    def spoil(self, state):
        state["exp_avg_sq"].zero_()


@broken("learning_rate")
class ResumedTooFast(Resumed):
    def before(self, step):
        self.set_lr(0.6)


@broken("growth")
class TargetsFeedBack(Regression):
    steps = 260

    def make_optimizer(self):
        return torch.optim.Adam(self.model.parameters(), lr=1e-3)

    def loss(self, x, y):
        out = self.model(x)
        return F.mse_loss(out, 1.2 * out.detach() + 0.2 + 0.3 * y)


@broken("nondeterministic")
class FlakyKernel(Run):
    def build(self):
        faults = bytearray([0] * 50 + [1, 0, 1])  # in a step, and in one of its replays, which do not undo the pops
        return around(lambda h: h.relu() * (torch.nan if faults and faults.pop(0) else 1))


@broken("precision", "1")
class OverflowToNan(Half):
    def build(self):
        self.gain = 1.0
        return around(lambda h: (h * self.gain).exp() / (h * self.gain).exp().sum(1, keepdim=True))

    def before(self, step):
        self.gain = 8.0 if step >= 5 else 1.0


@broken("precision", "1")
class OverflowToZero(Half):
    def build(self):
        return around(lambda h: h / (400 * h).square().mean(1, keepdim=True).sqrt() * 400)


@broken("precision")
class GradientsUnderflow(Half):
    def loss(self, x, y):
        return super().loss(x, y) * 1e-7


@broken("precision", "1")
class GrowsPastFp16(Half):
    steps = 225

    def build(self):
        self.gain = 1.0
        return around(lambda h: F.layer_norm((h.tanh() * self.gain).float(), (24,)))

    def before(self, step):
        self.gain = 300 * 1.025**step


@healthy
class LargeSteadyFp16(Half):
    def build(self):
        return around(lambda h: F.layer_norm((h.tanh() * 30000).float(), (24,)))


@healthy
class MaskedFp16(Half):
    def build(self):
        mask = (torch.arange(24) > 20).half()
        return around(lambda h: 10 * (h - 65504 * mask).softmax(1))


@broken("precision")
class ScalerNeverUpdated(Half):
    def update(self, loss):
        self.scaler = getattr(self, "scaler", None) or torch.amp.GradScaler("cpu", init_scale=2.0**30)
        self.optimizer.zero_grad()
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update(2.0**30)


@healthy
class WithScaler(Half):
    def update(self, loss):
        self.scaler = getattr(self, "scaler", None) or torch.amp.GradScaler("cpu", init_scale=2.0**24)
        self.optimizer.zero_grad()
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()


@broken("precision")
class Bf16Weights(Run):
    lr = 1e-5

    def build(self):
        return super().build().bfloat16()

    def loss(self, x, y):
        return F.cross_entropy(self.model(x.bfloat16()).float(), y)


@healthy
class Bf16WeightsAtAHighRate(Bf16Weights):
    lr = 3e-3


@broken("no_gradient", "0")
class Detached(Run):
    def build(self):
        return around(lambda h: h.relu().detach())


@broken("no_gradient", "0")
class Rounded(Run):
    def build(self):
        return around(torch.round)


@broken("no_gradient", "0", "2", "4")
class ZeroInitialisation(Run):
    def build(self):
        model = super().build()
        for parameter in model.parameters():
            nn.init.zeros_(parameter)
        return model


@broken("no_gradient", "0")
class DeepSigmoid(Run):
    def build(self):
        hidden = [layer for _ in range(11) for layer in (nn.Linear(12, 12), nn.Sigmoid())]
        return nn.Sequential(*hidden, nn.Linear(12, 6))

    def make_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), lr=0.1)


class TwoHeads(nn.Module):
    def __init__(self, cut):
        super().__init__()
        self.unused, self.body, self.head, self.cut = nn.Linear(24, 2), nn.Linear(12, 24), nn.Linear(24, 6), cut

    def forward(self, x):
        hidden = self.cut(self.body(x).relu())
        self.unused(hidden)
        return self.head(hidden)


@healthy
class UnusedHead(Run):
    def build(self):
        return TwoHeads(lambda h: h)


@broken("no_gradient", "body")
class DetachedBesideUnusedHead(Run):
    def build(self):
        return TwoHeads(torch.Tensor.detach)


@healthy
class FrozenInEvalMode(Detached):
    def build(self):
        model = super().build()
        model[0].eval()
        return model


@healthy
class TargetNetwork(Run):
    def build(self):
        online = super().build()
        return nn.ModuleDict({"online": online, "target": copy.deepcopy(online)})

    def loss(self, x, y):
        with torch.no_grad():
            target = self.model.target(x)
        out = self.model.online(x)
        return F.cross_entropy(out, y) + 0.01 * F.mse_loss(out, target)


@healthy
class ClampedTemperature(Run):
    def build(self):
        model = super().build()
        model.scale = nn.Parameter(torch.tensor(3.0))
        return model

    def loss(self, x, y):
        return F.cross_entropy(self.model(x) * self.model.scale.clamp(max=2), y)


@healthy
class HingeSatisfied(Run):
    steps, lr = 220, 0.03

    def loss(self, x, y):
        return F.multi_margin_loss(self.model(self.centres[y]), y)


@broken("not_updated", "4")
class LeftOutOfTheOptimizer(Run):
    def make_optimizer(self):
        return torch.optim.Adam(self.model[:4].parameters(), lr=self.lr)


@broken("not_updated")
class DecayPerBatch(Run):
    steps = 260

    def before(self, step):
        self.set_lr(self.lr * 0.8**step)


@broken("not_updated")
class ClearedTooLate(Run):
    def update(self, loss):
        loss.backward()
        self.optimizer.zero_grad()
        self.optimizer.step()


@healthy
class FrozenByZeroRate(Run):
    def make_optimizer(self):
        groups = [{"params": self.model[:4].parameters(), "lr": 0.0}, {"params": self.model[4].parameters()}]
        return torch.optim.Adam(groups, lr=0.01)


@broken("stale_gradients")
class NeverCleared(Run):
    def update(self, loss):
        loss.backward()
        self.optimizer.step()


@broken("stale_gradients", "4")
class PartlyCleared(Run):
    def update(self, loss):
        self.model[:4].zero_grad()
        loss.backward()
        self.optimizer.step()


@healthy
class ZeroedInPlace(Run):
    def update(self, loss):
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=False)


@healthy
class GradientsAssigned(Run):
    def update(self, loss):
        parameters = list(self.model.parameters())
        for parameter, gradient in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
            parameter.grad = gradient
        self.optimizer.step()


@healthy
class Gan(Run):
    def build(self):
        return nn.ModuleDict({"generator": nn.Linear(12, 12), "critic": around(F.leaky_relu)})

    def make_optimizer(self):
        return [torch.optim.Adam(part.parameters(), lr=1e-3) for part in self.model.values()]

    def step(self, step):
        real, (generator, critic) = self.batches[step][0], self.model.values()
        fake = generator(torch.randn(32, 12))
        self.optimizer[1].zero_grad(set_to_none=False)
        (F.softplus(critic(fake.detach())) + F.softplus(-critic(real))).mean().backward()
        self.optimizer[1].step()
        self.optimizer[0].zero_grad(set_to_none=False)
        F.softplus(-critic(fake)).mean().backward()
        self.optimizer[0].step()

    def train(self, **options):
        return super().train(on_divergence="ignore", **options)


@healthy
class HarderData(Run):
    steps = 260

    def batch(self, step):
        x, y = super().batch(step)
        return x + (step >= 120) * 1.3 * torch.randn(32, 12), y


@healthy
class OneSampleBatches(Regression):
    lr = 1e-3

    def batch(self, step):
        x, y = super().batch(step)
        return x[:1], y[:1] * (0.05 if step == 0 else 1)


@healthy
class PrunedWithoutHarm(Run):
    def before(self, step):
        if step == 100:
            weight = self.model[2].weight.data
            weight[weight.abs() < weight.abs().median()] = 0


@healthy
class FrozenByRemovingGradients(Run):
    def update(self, loss):
        self.optimizer.zero_grad()
        loss.backward()
        self.model[0].zero_grad()
        self.optimizer.step()


@healthy
class LargeTables(Run):
    def build(self):
        return nn.ModuleList(nn.Embedding(50_000, 2, sparse=True) for _ in range(2))

    def make_optimizer(self):
        return torch.optim.SGD(self.model.parameters(), lr=0.1)

    def batch(self, step):
        return torch.randint(50_000, (2, 16))

    def loss(self, x, y):
        return F.softplus((self.model[0](x) * self.model[1](y)).sum(1)).mean()


@healthy
class PenaltyRampsUp(Run):
    steps = 220

    def before(self, step):
        self.weight = max(step - 100, 0) / 60

    def loss(self, x, y):
        out = self.model(x)
        return F.cross_entropy(out, y) + self.weight * (1 + 0.01 * out.square().mean())


@broken("bad_data")
class MissingCodedAsMinusOne(Run):
    def batch(self, step):
        x, y = super().batch(step)
        x = x.exp()
        x[2, 2] = -1 if step == 50 else x[2, 2]
        return x, y

    def loss(self, x, y):
        return super().loss(x.log(), y)
