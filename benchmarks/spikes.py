"""Runs saved from finite outliers, and healthy steps skipped, against a 6-sigma rule and gradient clipping."""

import logging
import math
import statistics
from collections import deque
from functools import partial

import torch
from torch import nn
from torch.nn import functional as F

import surefoot
from benchmarks.timing import print_table

STEPS, SEEDS = 300, 10
RIVALS = ("nothing", "clipping", "6 sigma", "surefoot")
OPTIMIZERS = {"Adam": partial(torch.optim.Adam, lr=0.01), "SGD": partial(torch.optim.SGD, lr=0.02, momentum=0.9)}


def target(x):
    return (x[..., :1] * x[..., 1:2]).tanh() + x[..., 2:3]


def data(seed, kind):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(STEPS, 16, 6, generator=generator)
    y = target(x)
    noise = 0.1 * torch.randn(y.shape, generator=generator)
    match kind:
        case "a label of 1e9":
            y[100, 3] = 1e9
        case "a label of 9999 at step 3":
            y[3, 3] = 9999
        case "an input of 9999 every 50 steps":
            x[25::50, 3, 2] = 9999
        case "a label of 300":
            y[100, 3] = 300
        case "heavy-tailed noise":  # Student's t with 2 degrees of freedom
            noise /= torch.randn(2, *y.shape, generator=generator).square().mean(0).sqrt()
        case "labels grow 5 times":
            y[150:] *= 5
    return zip(x, y + noise, strict=True)


def train(seed, kind, rival, make_optimizer):
    """Return the final test loss, which is infinite for a run that was stopped, and the number of skipped steps."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 1))
    optimizer = make_optimizer(model.parameters())
    guard = surefoot.Guard(model, optimizer, on_spike="skip", directory=None) if rival == "surefoot" else None
    windows, skips = (deque(maxlen=128), deque(maxlen=128)), 0
    for x, y in data(seed, kind):
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), y)
        loss.backward()
        if rival in ("clipping", "6 sigma"):
            norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0 if rival == "clipping" else torch.inf)
            values = loss.item(), norm.item()
            is_outlier = rival == "6 sigma" and any(map(is_six_sigma, windows, values))
            for window, value in zip(windows, values, strict=True):
                window.append(value)
            if is_outlier:
                skips += 1
                continue
        try:
            optimizer.step()
        except surefoot.TrainingDiverged:
            return math.inf, guard.counts["skips"]
    if guard:
        guard.close()
    x = torch.randn(2000, 6)
    return F.mse_loss(model(x), target(x)).item(), guard.counts["skips"] if guard else skips


def is_six_sigma(window, value):
    return len(window) > 1 and value > statistics.fmean(window) + 6 * torch.tensor(window).std().item()


def compare(name, make_optimizer) -> None:
    def runs(kind, rival):
        return [train(seed, kind, rival, make_optimizer) for seed in range(SEEDS)]

    clean = [loss for loss, _ in runs("clean", "nothing")]

    def saved(kind, rival):
        return sum(loss < 1.5 * usual for (loss, _), usual in zip(runs(kind, rival), clean, strict=True))

    troubles = ("a label of 1e9", "a label of 9999 at step 3", "an input of 9999 every 50 steps", "a label of 300")
    rows = [(kind, *(str(saved(kind, rival)) for rival in RIVALS)) for kind in troubles]
    print_table(f"{name}: runs of {SEEDS} that end within 1.5 times a clean run's test loss", ("", *RIVALS), rows)
    rows = [
        (kind, *(str(sum(skips for _, skips in runs(kind, rival))) for rival in RIVALS[2:]))
        for kind in ("clean", "heavy-tailed noise", "labels grow 5 times")
    ]
    print_table(f"{name}: healthy steps skipped, of {STEPS * SEEDS:,}", ("", *RIVALS[2:]), rows)


def main() -> None:
    logging.getLogger("surefoot").setLevel(logging.CRITICAL)
    for name, make_optimizer in OPTIMIZERS.items():
        compare(name, make_optimizer)


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
