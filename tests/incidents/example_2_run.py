"""The run that made the incidents in example_2/. They stand for users' old folders: never make them again."""

import torch
from torch import nn
from torch.utils.data import DataLoader, Subset

import surefoot


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        # Large enough to be left out, and the same on any machine.
        self.table = nn.Parameter((torch.arange(70_000.0) % 7).view(-1, 4), requires_grad=False)
        self.hidden, self.head = nn.Linear(4, 3), nn.Linear(3, 1)

    def forward(self, counts):
        shares = counts / counts.sum(dim=1, keepdim=True)
        return self.head(self.hidden(shares + self.table[0]).tanh()).square().mean()


def record(directory):
    """Train with one line on documents of which one is empty, and with a layer that no optimizer holds."""
    model = Net()
    documents = [{"counts": torch.randint(1, 9, (4,)) * float(n != 45), "title": f"document {n}"} for n in range(60)]
    optimizer = torch.optim.SGD(model.head.parameters(), lr=0.001)
    with surefoot.Guard(model, optimizer, on_fault="skip", directory=directory, max_incidents=2):
        for _ in range(8):
            for batch in DataLoader(Subset(documents, range(4, 60)), batch_size=2):
                model.zero_grad()
                model(batch["counts"]).backward()
                optimizer.step()
