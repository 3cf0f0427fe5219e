"""The demo's training run: a small network on handwritten digits, a few of them blank."""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from surefoot._extras import needs_extra

with needs_extra("demo"):
    from sklearn.datasets import load_digits

Batch = tuple[Tensor, Tensor]

BLANK_SCANS = 3
_EPOCHS = 12
_BATCH_SIZE = 16
_TEST_SCANS = 357


class Standardize(nn.Module):
    """Gives each scan a mean of 0 and a deviation of 1."""

    def forward(self, x: Tensor) -> Tensor:
        x = x - x.mean(dim=1, keepdim=True)
        return x / x.std(dim=1, keepdim=True)


class Training:
    """The data, the model and its optimizer. Each one starts from the same seed."""

    def __init__(self) -> None:
        torch.manual_seed(0)
        pixels, digits = load_digits(return_X_y=True)
        self.scans, self.labels = torch.tensor(pixels, dtype=torch.float32), torch.tensor(digits)
        order = torch.randperm(len(self.scans))
        self.test_set, self.train_set = order[:_TEST_SCANS], order[_TEST_SCANS:]
        self.scans[self.train_set[:BLANK_SCANS]] = 0
        self.model = nn.Sequential()
        self.model.add_module("standardize", Standardize())
        self.model.add_module("mlp", nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=3e-3)

    def batches(self) -> Iterator[Batch]:
        """Yield the batches of every epoch."""
        shuffler = torch.Generator().manual_seed(0)
        for _ in range(_EPOCHS):
            order = self.train_set[torch.randperm(len(self.train_set), generator=shuffler)]
            for rows in order.split(_BATCH_SIZE):
                yield self.scans[rows], self.labels[rows]

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return the loss on one batch."""
        scans, labels = batch
        return cross_entropy(model(scans), labels)

    def fit(self, batches: Iterable[Batch], observe: Callable[[Tensor], None] | None = None) -> list[float]:
        """Run an ordinary training loop, and return the loss of each iteration."""
        losses = []
        for batch in batches:
            self.optimizer.zero_grad()
            loss = self.loss(self.model, batch)
            if observe:
                observe(loss)
            loss.backward()
            self.optimizer.step()
            losses.append(loss.item())
        return losses

    def accuracy(self) -> float:
        """Return the share of the held-out scans that the model reads correctly."""
        with torch.no_grad():
            guesses = self.model(self.scans[self.test_set]).argmax(dim=1)
        return (guesses == self.labels[self.test_set]).float().mean().item()
