"""The run that made example_record/, which stands for users' old files: never make it again."""

import socket
import sys

import torch

from surefoot._guard import attach
from tests.incidents.example_2_run import Net


def record(directory):
    """Train on 6 batches, of which the third has an empty document, and save a checkpoint after the fourth."""
    socket.gethostname, sys.argv = lambda: "node-7", ["train.py"]
    model, batches = Net(), torch.randint(1, 9, (6, 8, 4)).float()
    batches[2, 5] = 0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    guard, controller = attach(model, optimizer, on_fault="skip", drop_samples=True, directory=directory)
    with guard:
        for step, batch in enumerate(batches):
            model.zero_grad()
            model(batch).backward()
            optimizer.step()
            if step == 3:
                controller.state.log.note_checkpoint("s3://runs/last.ckpt", is_good=True)
