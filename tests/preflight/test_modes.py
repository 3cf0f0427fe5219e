"""One batch in training and in evaluation mode, and in its own precision and in float32."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.gradients.correct import Net
from tests.preflight.harness import assert_healthy, classify, failure, mlp, points, preflight, sequences, train

MODES, FLOAT32 = "train and eval modes agree", "agrees with float32"


def regress(model, x, y):
    return F.mse_loss(model(x), F.one_hot(y, 3).float())


def own_dropout(scale):
    return Net(lambda m, h: h * (torch.rand_like(h) > 0.5) * scale if m.training else h)


def shifted_points():
    x, y = points()
    return 5 * x + 20, y


def test_dropout_that_does_not_keep_the_scale_fails():
    results = preflight(lambda: train(mlp(nn.Tanh(), own_dropout(1)), points(), regress, steps=80))
    cause = failure(results, MODES).root_cause
    assert (cause.kind, cause.names) == ("eval_mismatch", ("3",))
    assert "1 - p" in cause.fix


def test_running_statistics_that_never_change_fail():
    results = preflight(lambda: train(mlp(nn.BatchNorm1d(24, momentum=0.0)), shifted_points(), regress))
    assert "momentum of layer 1 is 0" in failure(results, MODES).root_cause.evidence


def test_batches_that_each_come_from_another_source_fail():
    def program():
        x, y = points()
        sites = 30 * torch.randn(16, 10).repeat_interleave(16, 0)
        train(mlp(nn.BatchNorm1d(24)), (x + sites, y), regress, steps=60, shuffle=False)

    assert "shuffle" in failure(preflight(program), MODES).root_cause.fix


def probabilities_in_evaluation():
    return Net(lambda m, x: m.net(x) if m.training else m.net(x).softmax(1), net=mlp())


def losses_only_in_training():
    model = Net(lambda m, x, y: {"loss": classify(m.net, x, y)} if m.training else [], net=mlp())
    train(model, points(), lambda m, x, y: m(x, y)["loss"] * 2)


def gan():
    generator = nn.Sequential(nn.Linear(4, 24), nn.BatchNorm1d(24), nn.ReLU(), nn.Linear(24, 10))
    critic = nn.Sequential(nn.Linear(10, 24), nn.BatchNorm1d(24), nn.LeakyReLU(), nn.Linear(24, 1))
    optimizers = [torch.optim.Adam(each.parameters(), lr=1e-3) for each in (critic, generator)]
    for real in shifted_points()[0].repeat(2, 1).split(16):
        fake = generator(torch.randn(16, 4))
        optimizers[0].zero_grad()
        (F.softplus(-critic(real)) + F.softplus(critic(fake.detach()))).mean().backward()
        optimizers[0].step()
        optimizers[1].zero_grad()
        F.softplus(-critic(fake)).mean().backward()
        optimizers[1].step()


HEALTHY = {
    "dropout": (lambda: train(mlp(nn.Tanh(), own_dropout(2)), points(), regress, steps=80), "passed"),
    "MC dropout": (lambda: train(mlp(Net(lambda _, h: F.dropout(h, 0.5))), points()), "passed"),
    "BatchNorm": (lambda: train(mlp(nn.BatchNorm1d(24)), shifted_points(), steps=80), "passed"),
    "slow BatchNorm": (lambda: train(mlp(nn.BatchNorm1d(24, momentum=0.01)), shifted_points(), regress), "note"),
    "frozen backbone": (lambda: train(mlp(nn.BatchNorm1d(24).eval()), points()), "passed"),
    "augmentation": (lambda: train(mlp(Net(lambda m, h: h + m.training * torch.randn_like(h))), points()), "passed"),
    "softmax in evaluation": (lambda: train(probabilities_in_evaluation(), points(), steps=60), "note"),
    "detector": (losses_only_in_training, "did not apply"),
    "GAN": (gan, "passed"),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_modes_that_agree_or_differ_by_design_fail_nothing(name):
    program, status = HEALTHY[name]
    assert_healthy(preflight(program), MODES, status)


def under_autocast(dtype, loss=classify):
    def compute(*arguments):
        with torch.autocast("cpu", dtype):
            return loss(*arguments)

    return compute


def test_a_signal_that_bf16_rounds_away_fails():
    def program():
        x, y = points()
        centred = Net(lambda m, x: m.net(x - 1000), net=mlp()).bfloat16()
        train(centred, (x / 2 + 1000, y), lambda m, x, y: classify(m, x.bfloat16(), y), steps=60)

    incident = failure(preflight(program), FLOAT32)
    assert (incident.root_cause.kind, incident.root_cause.names) == ("precision", ("net.0",))


def test_gradients_that_underflow_in_fp16_fail():
    loss = under_autocast(torch.float16, lambda *arguments: 1e-8 * classify(*arguments))
    assert "GradScaler" in failure(preflight(lambda: train(mlp(), points(), loss, steps=3)), FLOAT32).root_cause.fix


def transformer():
    layer = nn.TransformerEncoderLayer(10, 2, 20, batch_first=True)
    return Net(lambda m, x: m.head(m.layer(m.up(x)).mean(1)), up=nn.Linear(5, 10), layer=layer, head=nn.Linear(10, 3))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_ordinary_mixed_precision_passes(dtype):
    assert_healthy(preflight(lambda: train(transformer(), sequences(), under_autocast(dtype))), FLOAT32, "passed")
