"""Guard a hand-written loop with accumulation, clipping and a scheduler. One row of its data is all zeros."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import surefoot

ACCUMULATE = 2


def main():
    torch.manual_seed(0)
    features = torch.randn(1024, 16)
    labels = features[:, :4].argmax(1)
    features[401] = 0  # sample 17 of batch 12
    loader = DataLoader(TensorDataset(features, labels), batch_size=32)

    model = nn.Sequential(nn.Linear(16, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 4))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 48)
    guard = surefoot.Guard(model, optimizer, on_fault="skip")

    for epoch in range(3):
        losses = []
        for index, (x, y) in enumerate(loader):
            loss = F.cross_entropy(model(x / x.norm(dim=1, keepdim=True)), y)
            (loss / ACCUMULATE).backward()
            if (index + 1) % ACCUMULATE == 0:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
                if not guard.skipped:
                    losses.append(loss.item())
        print(f"Epoch {epoch}: loss {sum(losses) / len(losses):.2f}")
    print(guard)


if __name__ == "__main__":
    main()
