"""The demo's training script: a small network on handwritten digits, some of them blank. It knows no guard."""

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

BLANK_ROWS = list(range(17, 1440, 49))
_EPOCHS = 20
_TEST_SCANS = 357


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))

    def forward(self, x: Tensor) -> Tensor:
        x = x - x.mean(dim=1, keepdim=True)
        x = x / x.std(dim=1, keepdim=True)
        return self.layers(x)


class Training:
    """The data, the model and its optimizer. Each one starts from the same seed."""

    def __init__(self) -> None:
        torch.manual_seed(0)
        pixels, digits = load_digits(return_X_y=True)
        order = torch.randperm(len(pixels))
        scans, labels = torch.tensor(pixels, dtype=torch.float32)[order], torch.tensor(digits)[order]
        scans[BLANK_ROWS] = 0
        self.loader = DataLoader(TensorDataset(scans[:-_TEST_SCANS], labels[:-_TEST_SCANS]), 256, shuffle=True)
        self.test_set = scans[-_TEST_SCANS:], labels[-_TEST_SCANS:]
        self.model = Classifier()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=5e-3)

    def run(self) -> str:
        """Train, and return the accuracy."""
        for _ in range(_EPOCHS):
            for scans, labels in self.loader:
                self.optimizer.zero_grad()
                cross_entropy(self.model(scans), labels).backward()
                self.optimizer.step()
        return self.accuracy()

    def accuracy(self) -> str:
        """Return a line with the accuracy on the held-out scans."""
        scans, labels = self.test_set
        with torch.no_grad():
            return f"Test accuracy: {(self.model(scans).argmax(dim=1) == labels).float().mean():.1%}"


if __name__ == "__main__":
    print(Training().run())
