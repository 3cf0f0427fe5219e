"""What bad rows cost: time on the reference GPT-2, and accuracy on handwritten digits."""

import logging
import statistics
import time
from contextlib import nullcontext, suppress

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import surefoot
from benchmarks import workloads
from benchmarks.timing import print_table

GLOBAL_BATCH, LENGTH, STEPS, BAD_SHARE = 256, 128, 5, 0.02
DROPS = {"on_fault": "skip", "drop_samples": True, "directory": None}
SEEDS, EPOCHS, TRAINING_SCANS = range(5), 40, 1400


class LanguageRun:
    """Each row has a weight for each token's loss. A bad row's weights are all zero, so its mean is 0 / 0.

    No input is NaN and no row comes twice, so every bad row has to be searched for.
    """

    def __init__(self, size, bad_share, options):
        self.work, self.passes = workloads.gpt2(), GLOBAL_BATCH // size
        generator, rows = torch.Generator().manual_seed(0), GLOBAL_BATCH * STEPS
        tokens, weights = torch.randint(2048, (rows, LENGTH), generator=generator), torch.ones(rows, LENGTH - 1)
        weights[torch.randperm(rows, generator=generator)[: round(rows * bad_share)]] = 0
        self.batches = iter(DataLoader(TensorDataset(tokens, weights), size))
        self.options = options

    def seconds(self, steps):
        """Yield the time of each step."""
        model, optimizer = self.work.model, self.work.optimizer
        with surefoot.Guard(model, optimizer, **self.options) if self.options else nullcontext() as self.guard:
            for _ in range(steps):
                start = time.perf_counter()
                for _ in range(self.passes):
                    tokens, weights = next(self.batches)
                    losses = F.cross_entropy(model(tokens).logits[:, :-1].mT, tokens[:, 1:], reduction="none")
                    (((losses * weights).sum(1) / weights.sum(1)).mean() / self.passes).backward()
                self.work.clip()
                optimizer.step()
                optimizer.zero_grad()
                yield time.perf_counter() - start

    def over_clean(self, steps):
        """Return each step's time over that of a step on clean data without a guard, which is made just before it."""
        clean = LanguageRun(GLOBAL_BATCH // self.passes, 0, None)
        return [own / plain for plain, own in zip(clean.seconds(steps), self.seconds(steps), strict=True)]


def time_with_bad_rows():
    table = []
    for size in (8, 256):
        healthy = LanguageRun(size, 0, DROPS).over_clean(3)[1:]
        first, *later = (run := LanguageRun(size, BAD_SHARE, DROPS)).over_clean(STEPS)
        ratios = [f"{ratio:.2f}" for ratio in (statistics.mean(healthy), first, statistics.mean(later))]
        counts = run.guard.counts
        table.append((f"{run.passes} x {size}", *ratios, str(counts["dropped_samples"]), str(counts["skips"])))
    columns = "batch", "healthy, guarded", "first bad step", "later bad steps", "dropped", "skipped"
    print_table(
        f"Time of a step with {BAD_SHARE:.0%} bad rows, over that without a guard on clean data", columns, table
    )


def accuracy(seed, bad_share, options, *, filters=False):
    torch.manual_seed(seed)
    scans, labels = map(torch.tensor, load_digits(return_X_y=True))
    scans = scans.float() / 16
    scans[torch.randperm(TRAINING_SCANS)[: round(TRAINING_SCANS * bad_share)], 5] = torch.nan
    loader = DataLoader(TensorDataset(scans[:TRAINING_SCANS], labels[:TRAINING_SCANS]), GLOBAL_BATCH, shuffle=True)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    with suppress(surefoot.TrainingDiverged), surefoot.Guard(model, optimizer, **options) if options else nullcontext():
        for _ in range(EPOCHS):
            for x, y in loader:
                kept = x.isfinite().all(1) if filters else slice(None)
                optimizer.zero_grad()
                F.cross_entropy(model(x[kept]), y[kept]).backward()
                optimizer.step()
    with torch.no_grad():
        return (model(scans[TRAINING_SCANS:]).argmax(1) == labels[TRAINING_SCANS:]).float().mean().item()


def accuracy_with_bad_rows():
    rivals = {
        "no guard": (None, False),
        "skipping": (DROPS | {"drop_samples": False}, False),
        "dropping": (DROPS, False),
        "filtered by hand": (None, True),
    }
    table = [
        (
            f"{share:.1%}",
            *(
                f"{statistics.mean(accuracy(seed, share, options, filters=filters) for seed in SEEDS):.1%}"
                for options, filters in rivals.values()
            ),
        )
        for share in (0.001, 0.01, 0.05)
    ]
    print_table(f"Test accuracy on digits, the mean of {len(SEEDS)} seeds", ("bad rows", *rivals), table)


if __name__ == "__main__":
    torch.set_num_threads(1)
    logging.getLogger("surefoot").setLevel(logging.CRITICAL)
    accuracy_with_bad_rows()
    time_with_bad_rows()
