"""How many troubled runs end as good as a clean one: unguarded, with skipping alone, and with rollback.

Every run gets the same number of batches, so the steps that a rollback throws away are lost.
"""

import argparse
import itertools
import logging
import math
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

import surefoot
from benchmarks.timing import print_table
from benchmarks.workloads import classification_loss

STEPS = 2000
TROUBLE = 750
ARMS = {
    "unguarded": {},
    "skip": {"on_fault": "skip"},
    "rollback": {"on_fault": "rollback", "on_divergence": "rollback"},
}


@cache
def digits():
    images, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    images, labels = torch.tensor(images, dtype=torch.float32)[order] / 16, torch.tensor(labels)[order]
    return (images[:1300], labels[:1300]), (images[1300:], labels[1300:])


@dataclass
class Digits:
    """A classifier of handwritten digits, judged by its test accuracy."""

    rate: Callable[[int], float] = lambda step: 0.05
    corrupt: range = range(0)
    damage: Callable[[torch.Tensor], object] | None = None

    def build(self):
        model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
        return model, torch.optim.SGD(model.parameters(), lr=1, momentum=0.9)

    def batches(self, model, generator) -> Iterator:
        images, labels = digits()[0]
        for step in itertools.count():
            if step == TROUBLE and self.damage:
                self.damage(model[2].weight.data)
            rows = torch.randint(len(labels), (32,), generator=generator)
            if step in self.corrupt:  # raw bytes in place of normalised pixels
                yield torch.randint(256, (32, 64), generator=generator).float(), labels[rows]
            else:
                yield images[rows], labels[rows]

    def quality(self, model) -> float:
        images, labels = digits()[1]
        return (model(images).argmax(1) == labels).float().mean().item()


class CharacterModel(nn.Module):
    """A post-norm transformer, which is known to collapse when its rate is a little too high."""

    def __init__(self, width=48, length=24):
        super().__init__()
        self.embed, self.place = nn.Embedding(128, width), nn.Parameter(torch.randn(length, width))
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(width, 2, 96, 0.0, batch_first=True) for _ in range(3))
        self.head = nn.Linear(width, 128)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(length))

    def forward(self, tokens):
        hidden = self.embed(tokens) + self.place
        for layer in self.layers:
            hidden = layer(hidden, self.mask, is_causal=True)
        return self.head(hidden).transpose(1, 2)


@cache
def text():
    """The source of the standard library's `argparse`, in pieces of 25 characters."""
    source = " ".join(Path(argparse.__file__).read_text().split()).encode("ascii", "replace")
    pieces = torch.tensor(list(source)).unfold(0, 25, 25)
    pieces = pieces[torch.randperm(len(pieces), generator=torch.Generator().manual_seed(0))]
    return pieces[400:], pieces[:400]


@dataclass
class Characters:
    """Next-character prediction, judged by the inverse of the loss on held-out text. Nothing is injected."""

    peak: float

    def rate(self, step):
        if step < 600:
            return self.peak * (step + 1) / 600
        return self.peak * (1 + math.cos(math.pi * (step - 600) / (STEPS - 600))) / 2

    def build(self):
        model = CharacterModel()
        return model, torch.optim.Adam(model.parameters(), lr=1)

    def batches(self, model, generator) -> Iterator:
        while True:
            pieces = text()[0][torch.randint(len(text()[0]), (16,), generator=generator)]
            yield pieces[:, :-1], pieces[:, 1:]

    def quality(self, model) -> float:
        return 1 / F.cross_entropy(model(text()[1][:, :-1]), text()[1][:, 1:]).item()


def flip_exponent_bits(weight):
    """Flip the highest exponent bit of three weights, as faulty memory would. They become about 1e37."""
    weight.view(torch.int32).view(-1)[torch.randint(weight.numel(), (3,))] ^= 1 << 30


#: Each trouble, with the clean run that it is held against.
SCENARIOS = {
    "rate 100 times too high from step 750": (Digits(rate=lambda step: 0.05 if step < TROUBLE else 5.0), Digits()),
    "60 batches of corrupt data": (Digits(corrupt=range(TROUBLE, TROUBLE + 60)), Digits()),
    "bit flips in the weights": (Digits(damage=flip_exponent_bits), Digits()),
    "a layer overwritten with noise": (Digits(damage=lambda weight: weight.normal_(0, 30)), Digits()),
    "a transformer that diverges": (Characters(peak=0.1), Characters(peak=0.01)),
}


def train(task, seed: int, **options) -> float:
    """Return the quality at the end of the run."""
    torch.manual_seed(seed)
    model, optimizer = task.build()
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, task.rate)
    batches = itertools.islice(task.batches(model, torch.Generator().manual_seed(seed)), STEPS)
    guard = options and surefoot.Guard(model, optimizer, scheduler=scheduler, directory=None, replays=0, **options)
    try:
        for batch in guard.watch(batches) if guard else batches:
            optimizer.zero_grad()
            loss = classification_loss(model, batch)
            if guard:
                guard.observe(loss)
            loss.backward()
            optimizer.step()
            scheduler.step()
    except surefoot.TrainingDiverged:
        return 0.0  # a run that needs a person was not saved
    with torch.no_grad():
        quality = task.quality(model)
    return quality if math.isfinite(quality) else 0.0


def main(seeds: int = 10, only: str = "") -> None:
    logging.getLogger("surefoot").setLevel(logging.CRITICAL)
    rows = []
    for name, (troubled, clean) in SCENARIOS.items():
        if only in name:
            targets = [train(clean, seed) for seed in range(seeds)]
            row = [name]
            for options in ARMS.values():
                shares = [train(troubled, seed, **options) / target for seed, target in enumerate(targets)]
                row.append(f"{sum(share >= 0.95 for share in shares)}/{seeds} ({statistics.median(shares):.3f})")
            rows.append(row)
    print_table("Runs that end within 5% of the clean run (median share of its quality)", ("", *ARMS), rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--only", default="", help="run the scenarios whose name holds this text")
    torch.set_num_threads(1)
    main(**vars(parser.parse_args()))
