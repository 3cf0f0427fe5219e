"""Training loops in the shapes of well-known scripts. Each takes the step to spoil, and returns its modules."""

import copy

import torch
from torch import nn
from torch.distributions import Categorical, Normal
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset


def mlp(outputs=1, inputs=4, *last):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs), *last)


def data(is_bad, size=8):
    x = torch.randn(size, 4)
    if is_bad:
        x[3] = 0
    return x


def unit(x):
    return x / x.norm(dim=1, keepdim=True)


def classifier(bad=None, workers=0):
    x = torch.cat([data(step == bad) for step in range(12)])
    loader = DataLoader(TensorDataset(x, x.argmax(1)), batch_size=8, num_workers=workers)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 4))
    optimizer = torch.optim.Adadelta(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    for features, labels in loader:
        optimizer.zero_grad()
        F.cross_entropy(model(unit(features)), labels).backward()
        optimizer.step()
    scheduler.step()
    return [model]


def autoencoder(bad=None):
    model = mlp(4, 4, nn.Sigmoid())
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(12):
        x = data(step == bad)
        optimizer.zero_grad()
        F.binary_cross_entropy(model(unit(x)), x.sigmoid()).backward()
        optimizer.step()
    return [model]


def accumulating_with_a_scaler(bad=None):
    model = mlp()
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler("cpu")
    for step in range(12):
        for part in range(2):
            scaler.scale(model(unit(data(step == bad and part == 0))).square().mean() / 2).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return [model]


def two_optimizers_for_one_model(bad=None):
    model = mlp()
    matrices, others = ([p for p in model.parameters() if p.dim() == dim] for dim in (2, 1))
    optimizers = [torch.optim.SGD(matrices, momentum=0.9), torch.optim.AdamW(others)]
    for step in range(12):
        model(unit(data(step == bad))).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
    return [model]


def gan(bad=None):
    generator, critic = mlp(4), nn.Sequential(nn.BatchNorm1d(4), mlp(1, 4, nn.Sigmoid()))
    of_critic, of_generator = torch.optim.Adam(critic.parameters()), torch.optim.Adam(generator.parameters())
    ones, bce = torch.ones(8, 1), nn.BCELoss()
    for step in range(12):
        critic.zero_grad()
        bce(critic(unit(data(step == bad))), ones).backward()
        fake = generator(torch.randn(8, 4))
        bce(critic(fake.detach()), 1 - ones).backward()
        of_critic.step()
        generator.zero_grad()
        bce(critic(fake), ones).backward()
        of_generator.step()
    return [generator, critic]


def actor_critic(bad=None):
    actor, critic, log_alpha = mlp(2), mlp(1, 5), torch.zeros(1, requires_grad=True)
    target = copy.deepcopy(critic)
    optimizers = [torch.optim.Adam(each) for each in (critic.parameters(), actor.parameters(), [log_alpha])]

    def update(optimizer, loss):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    for step in range(12):
        states = data(False)
        with torch.no_grad():
            wanted = unit(data(step == bad))[:, :1] + target(torch.cat([states, actor(states)[:, :1]], 1))
        update(optimizers[0], F.mse_loss(critic(torch.cat([states, torch.randn(8, 1)], 1)), wanted))
        mean, log_std = actor(states).chunk(2, 1)
        policy = Normal(mean, log_std.exp())
        log_prob = policy.log_prob(action := policy.rsample())
        update(optimizers[1], (log_alpha.exp().item() * log_prob - critic(torch.cat([states, action], 1))).mean())
        update(optimizers[2], (-log_alpha.exp() * (log_prob.detach() - 1)).mean())
    return [actor, critic]


def bare_tensor(bad=None):
    weights = torch.ones(4, requires_grad=True)
    optimizer = torch.optim.SGD([weights])
    for step in range(12):
        optimizer.zero_grad()
        (unit(data(step == bad)) @ weights).square().mean().backward()
        optimizer.step()
    return [nn.ParameterList([weights.detach()])]


def adam_then_lbfgs(bad=None):
    model = mlp()
    optimizers = [torch.optim.Adam(model.parameters()), torch.optim.LBFGS(model.parameters(), max_iter=2)]
    for step in range(8):
        optimizer, x = optimizers[step >= 4], data(step == bad)

        def closure(optimizer=optimizer, x=x):
            optimizer.zero_grad()
            (loss := model(unit(x)).square().mean()).backward()
            return loss

        if step < 4:
            closure()
        optimizer.step(closure if step >= 4 else None)
    return [model]


def closures_only(bad=None):
    """As skorch does, it leaves even the first forward pass to a closure inside `step`."""
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters())
    for step in range(12):
        optimizer.zero_grad()
        optimizer.step(lambda step=step: model(unit(data(step == bad))).square().mean().backward())
    return [model]


def policy_gradient(bad_rollout=None, updates=40, growth=1.0):
    """Each rollout is used for many updates, and the returns are `growth` times those of the rollout before."""
    agent = mlp(3)
    optimizer = torch.optim.Adam(agent.parameters(), lr=1e-4)
    for rollout in range(4):
        states, returns = data(False, 32), (1 + torch.rand(32)) * growth**rollout
        with torch.no_grad():
            actions = Categorical(logits=agent(states)[:, :2]).sample()
        returns = returns * (torch.nan if rollout == bad_rollout else 1)
        for _ in range(updates):
            rows = torch.randperm(32)[:8]
            output = agent(states[rows])
            errors = returns[rows] - output[:, 2]
            log_prob = Categorical(logits=output[:, :2]).log_prob(actions[rows])
            optimizer.zero_grad()
            (errors.square() - errors.detach() * log_prob).mean().backward()
            optimizer.step()
    return [agent]


def weights_after(program, *args, **kwargs):
    torch.manual_seed(0)
    modules = nn.ModuleList(program(*args, **kwargs))
    return torch.cat([tensor.flatten().float() for tensor in modules.state_dict().values()] + [torch.rand(1)])
