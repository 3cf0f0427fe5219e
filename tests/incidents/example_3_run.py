"""The run that made example_3/, here and in tests/guard. They stand for users' old files: never make them again."""

import torch
from torch.utils.data import DataLoader

import surefoot
from tests.incidents.example_2_run import Net


def record(directory):
    """Train twice over documents of which two are empty, drop those, and return the guard's state."""
    model = Net()
    documents = [{"counts": torch.randint(1, 9, (4,)) * float(n not in (5, 18)), "id": f"doc-{n}"} for n in range(24)]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    options = {"on_fault": "skip", "drop_samples": True, "directory": directory, "max_incidents": 2}
    with surefoot.Guard(model, optimizer, **options) as guard:
        for _ in range(2):
            for batch in DataLoader(documents, batch_size=8):
                model.zero_grad()
                model(batch["counts"]).backward()
                optimizer.step()
    return guard.state_dict()
