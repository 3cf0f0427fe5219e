"""Small seeded runs for the tests of the trainer and the callbacks."""

import torch
from torch import nn

from surefoot import Trainer
from surefoot.callbacks import Callback

HOOKS = [name for name in vars(Callback) if name.startswith("on_")]


def parts():
    """A model with buffers and randomness, an optimizer with state, and a criterion."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 3))
    return model, torch.optim.Adam(model.parameters(), lr=0.01), nn.CrossEntropyLoss()


def make(*callbacks, **options):
    return Trainer(*parts(), callbacks=callbacks, **{"progress": False, **options})


def batches(count=6, *, bad=(), seed=1):
    generator = torch.Generator().manual_seed(seed)
    data = [(torch.randn(8, 4, generator=generator), torch.randint(3, (8,), generator=generator)) for _ in range(count)]
    for index in bad:
        data[index][0][2, 1] = torch.nan
    return data


def fitted(data, *callbacks, epochs=1, **options):
    trainer = make(*callbacks, **options)
    trainer.fit(data, epochs=epochs)
    return trainer


def assert_same_model(ours, theirs):
    ours, theirs = (run.state.model if isinstance(run, Trainer) else run for run in (ours, theirs))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


class Recorder:
    """A callback for us and for torchbearer that notes each hook."""

    def __init__(self):
        self.calls = []
        for hook in HOOKS:
            setattr(self, hook, lambda state, hook=hook: self.calls.append(hook))
