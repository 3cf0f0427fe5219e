"""Ordinary training programs, put together from parts that a test draws. None of them knows about surefoot."""

import collections
import itertools
import math
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, IterableDataset

FEATURES, WIDTH, CLASSES, ROWS = 5, 8, 3, 96


# What a model keeps besides its weights.


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, h):
        self.calls += 1
        return h * min(self.calls / 20, 1)


class MemoryBank(nn.Module):
    def __init__(self):
        super().__init__()
        self.bank = collections.deque([torch.zeros(WIDTH)], maxlen=4)

    def forward(self, h):
        past = torch.stack(list(self.bank)).mean(0)
        self.bank.append(h.detach().mean(0).nan_to_num())
        return h + 0.1 * past


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.hidden = nn.GRUCell(WIDTH, WIDTH), torch.zeros(1, WIDTH)

    def forward(self, h):
        h = self.cell(h.float(), self.hidden.expand(len(h), -1))
        self.hidden = h.detach().float().mean(0, keepdim=True).nan_to_num()
        return h


class RunningMean(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(WIDTH))

    def forward(self, h):
        self.mean.lerp_(h.detach().float().mean(0), 0.1)
        return h - self.mean.clone()


class Noise(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.draw = draw

    def forward(self, h):
        return h + 0.05 * self.draw()


def _own_torch_generator():
    generator = torch.Generator().manual_seed(1)
    return Noise(lambda: torch.randn(WIDTH, generator=generator))


LAYERS = {
    "none": nn.Tanh,
    "dropout": lambda: nn.Dropout(0.2),
    "batch norm": lambda: nn.Sequential(nn.Unflatten(1, (2, -1)), nn.BatchNorm1d(2), nn.Flatten()),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)),
    "lazy": lambda: nn.LazyLinear(WIDTH),
    "counter": Counting,
    "memory bank": MemoryBank,
    "recurrent": Recurrent,
    "running mean": RunningMean,
    "own torch generator": _own_torch_generator,
    "own NumPy generator": lambda: Noise(np.random.default_rng(1).normal),
    "global NumPy generator": lambda: Noise(lambda: np.random.normal()),
    "global Python generator": lambda: Noise(lambda: random.random()),
}


class Net(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.entry = nn.Identity()
        self.body = nn.Sequential(nn.Linear(FEATURES, WIDTH), nn.ReLU(), LAYERS[layer]())
        self.classes, self.value = nn.Linear(WIDTH, CLASSES), nn.Linear(WIDTH, 1)

    def forward(self, x):
        h = self.body(self.entry(x))
        return self.classes(h).float(), self.value(h).float().squeeze(1)


def _print_activations(model):
    model.body.register_forward_hook(lambda _, __, output: print(f"activations {output.sum().item():.3g}"))


def _scale_by_calls(model):
    calls = itertools.count()
    model.body.register_forward_pre_hook(lambda _, inputs: inputs[0] * (1 + 0.01 * (next(calls) % 3)))


def _print_gradients(model):
    model.body[0].weight.register_hook(lambda gradient: print(f"gradient {gradient.sum().item():.3g}"))


def _add_gradient_noise(model):
    model.body[0].weight.register_hook(lambda gradient: gradient + 0.01 * torch.randn_like(gradient))


def _keep_activations(model):
    kept = []
    model.body.register_forward_hook(lambda _, __, output: kept.append(output.detach()))
    return kept


HOOKS = {
    "none": lambda model: None,
    "prints activations": _print_activations,
    "counts calls": _scale_by_calls,
    "prints gradients": _print_gradients,
    "adds gradient noise": _add_gradient_noise,
    "keeps activations": _keep_activations,
}


# Each loss takes the two outputs, the labels, the targets and the step. Class 2 is rare.


def _regression(logits, value, label, target, step):
    return F.mse_loss(value, target)


def _classification(logits, value, label, target, step):
    return F.cross_entropy(logits, label)


def _weighted(logits, value, label, target, step):
    return (F.cross_entropy(logits, label, reduction="none") * torch.where(label == 2, 300.0, 1.0)).mean()


def _tasks_in_turn(logits, value, label, target, step):
    return 100 * F.mse_loss(value, target) if step % 17 == 16 else F.cross_entropy(logits, label)


def _empty_selection(logits, value, label, target, step):
    return F.cross_entropy(logits, label) + (value - target)[label == 2].square().mean()


def _ignored_labels(logits, value, label, target, step):
    return F.cross_entropy(logits, label.masked_fill(target < 1, -100))


def _root_of_hinge(logits, value, label, target, step):
    """Its gradient is NaN where the hinge is zero."""
    return F.cross_entropy(logits, label) + ((value - target).abs() * (label == 2)).sum().sqrt()


def _probabilities(logits, value, label, target, step):
    return F.binary_cross_entropy(value.sigmoid(), (label == 0).float())


def _policy_gradient(logits, value, label, target, step):
    policy = torch.distributions.Categorical(logits=logits)
    action = policy.sample()
    return -(policy.log_prob(action) * ((action == label).float() - 0.5)).mean()


LOSSES = {
    loss.__name__[1:].replace("_", " "): loss
    for loss in (
        *(_regression, _classification, _weighted, _tasks_in_turn, _empty_selection, _ignored_labels),
        *(_root_of_hinge, _probabilities, _policy_gradient),
    )
}


# Each loader takes the rows and the batch size, and yields batches without end.


def make_rows():
    x = torch.randn(ROWS, FEATURES)
    label = (x[:, 0] > 0).long()
    label[::48] = 2
    return x, label, x.sum(1)


class Augmented(Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        x, label, target = (column[index] for column in self.rows)
        return x + 0.01 * torch.randn(FEATURES) + 0.01 * random.random(), label, target


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        while True:
            index = np.random.randint(ROWS)
            yield tuple(column[index] for column in self.rows)


def _epochs(loader):
    while True:
        yield from loader


def _by_index(rows, size):
    while True:
        indices = torch.randint(ROWS, (size,))
        yield [column[indices] for column in rows]


def _from_thread(rows, size):
    batches = _by_index(rows, size)
    with ThreadPoolExecutor(1) as pool:
        while True:
            yield pool.submit(next, batches).result()


def _sorting_collate(samples):
    print(f"collated {len(samples)}")
    return torch.utils.data.default_collate(sorted(samples, key=lambda sample: sample[2]))


LOADERS = {
    "slices": lambda rows, size: _epochs(list(zip(*(column.split(size) for column in rows), strict=True))),
    "random indices": _by_index,
    "shuffled": lambda rows, size: _epochs(DataLoader(Augmented(rows), size, shuffle=True)),
    "own collate": lambda rows, size: _epochs(DataLoader(Augmented(rows), size, collate_fn=_sorting_collate)),
    "stream": lambda rows, size: _epochs(DataLoader(Stream(rows), size)),
    "worker": lambda rows, size: _epochs(DataLoader(Augmented(rows), size, num_workers=1, persistent_workers=True)),
    "data thread": _from_thread,
}


class SignSGD(torch.optim.Optimizer):
    """Not one of torch's, and it copes with gradients that are not finite."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.003})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter -= group["lr"] * parameter.grad.nan_to_num().sign()


def _one_for_each_part(model):
    heads = [*model.classes.parameters(), *model.value.parameters()]
    return [torch.optim.SGD(model.body.parameters(), 0.01), torch.optim.Adam(heads, 0.01)]


OPTIMIZERS = {
    "SGD": lambda model: [torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)],
    "Adam": lambda model: [torch.optim.Adam(model.parameters(), 0.01)],
    "fused AdamW": lambda model: [torch.optim.AdamW(model.parameters(), 0.01, fused=True)],
    "RMSprop": lambda model: [torch.optim.RMSprop(model.parameters(), 0.003)],
    "Adafactor": lambda model: [torch.optim.Adafactor(model.parameters())],
    "own": lambda model: [SignSGD(model.parameters())],
    "heads only": lambda model: [torch.optim.Adam([*model.classes.parameters(), *model.value.parameters()], 0.01)],
    "two": _one_for_each_part,
}
SCHEDULERS = {
    "none": lambda optimizer: None,
    "restarts": lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 25),
    "plateau": lambda optimizer: torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=5),
}


def _replace_nan(parameters):
    for parameter in parameters:
        if parameter.grad is not None:
            parameter.grad.nan_to_num_(0, 0, 0)


GRADIENT_STEPS = {
    "none": lambda parameters: None,
    "clips the norm": lambda parameters: nn.utils.clip_grad_norm_(parameters, 1.0),
    "clips values": lambda parameters: nn.utils.clip_grad_value_(parameters, 1.0),
    "replaces NaN": _replace_nan,
}
#: What happens two thirds into a run.
EVENTS = ("none", "outlier", "new task", "higher learning rate", "new head", "missing value")


@dataclass(frozen=True)
class Run:
    layer: str
    hook: str
    loss: str
    loader: str
    optimizer: str
    scheduler: str
    gradient_step: str
    event: str
    batch_size: int
    accumulation: int
    steps: int
    uses_bf16: bool
    evaluates: bool
    in_thread: bool

    def __call__(self):
        """Train, and return the model, its optimizers and its schedulers."""
        # A worker that is forked from another thread than the main one can crash, with or without surefoot.
        if not self.in_thread or self.loader == "worker":
            return self._train()
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(self._train).result()

    def _train(self):
        rows, model = make_rows(), Net(self.layer)
        with torch.no_grad():
            model(rows[0][:2])
        kept = HOOKS[self.hook](model)
        optimizers = OPTIMIZERS[self.optimizer](model)
        scheduler = SCHEDULERS[self.scheduler](optimizers[0])
        batches = LOADERS[self.loader](rows, self.batch_size)
        for step in range(self.steps):
            self._change_set_up(step, model, optimizers[0])
            model.zero_grad()
            for _ in range(self.accumulation):
                x, label, target = self._change_batch(step, *next(batches))
                with torch.autocast("cpu", enabled=self.uses_bf16):
                    outputs = model(x)
                loss = LOSSES[self.loss](*outputs, label, target, step)
                (loss / self.accumulation).backward()
            GRADIENT_STEPS[self.gradient_step](list(model.parameters()))
            for optimizer in optimizers:
                optimizer.step()
            if scheduler:
                scheduler.step(*[loss.item()] * (self.scheduler == "plateau"))
            print(f"step {step}: loss {loss.item()}, {len(kept or ())} kept")
            if self.evaluates and step % 10 == 9:
                with torch.no_grad():
                    print(f"validation {F.cross_entropy(model.eval()(rows[0])[0], rows[1]).item()}")
                model.train()
        batches.close()
        return [model, *optimizers, *filter(None, [scheduler])]

    def _change_set_up(self, step, model, optimizer):
        if step == self.steps * 2 // 3 and self.event == "higher learning rate":
            optimizer.param_groups[0]["lr"] *= 30
        elif step == self.steps * 2 // 3 and self.event == "new head":
            for head in (model.classes, model.value):
                nn.init.normal_(head.weight, std=3)

    def _change_batch(self, step, x, label, target):
        since = step - self.steps * 2 // 3
        if since == 0 and self.event in ("outlier", "missing value"):
            x = x.clone()
            x[0, 0] = 1e4 if self.event == "outlier" else math.nan
        elif since >= 0 and self.event == "new task":
            label, target = (label + 1) % CLASSES, 5 - 3 * target
        return x, label, target
