"""Train a classifier with Lightning on data that holds one constant row, which its normalization turns into NaN."""

import lightning
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from surefoot.integrations.lightning import GuardCallback


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 4))

    def forward(self, x):
        return self.layers((x - x.mean(1, keepdim=True)) / x.std(1, keepdim=True))

    def training_step(self, batch):
        x, y = batch
        loss = F.cross_entropy(self(x), y)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        x, y = batch
        self.log("accuracy", (self(x).argmax(1) == y).float().mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def main():
    lightning.seed_everything(0)
    x = torch.randn(1280, 16)
    y = x[:, :4].argmax(1)
    x[401] = 0  # sample 17 of batch 12
    train = DataLoader(TensorDataset(x[:1024], y[:1024]), batch_size=32)
    validation = DataLoader(TensorDataset(x[1024:], y[1024:]), batch_size=256)

    guard = GuardCallback(on_fault="skip")
    trainer = lightning.Trainer(callbacks=[guard], max_epochs=3, devices=1, log_every_n_steps=8)
    trainer.fit(Classifier(), train, validation)

    for incident in guard.incidents:
        if incident.kind == "fault":
            print(f"Step {incident.step}: {incident.action}, samples {incident.diagnosis.samples}")
    print(f"Accuracy: {trainer.callback_metrics['accuracy']:.2f}")


if __name__ == "__main__":
    main()
