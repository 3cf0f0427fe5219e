import lightning
import torch

import surefoot
from tests.guard.rigs import Net, line_of, loss_fn, make_batches, seed_everything, state_of, without


def train(batches, guarded):
    seed_everything()
    fabric, net = lightning.Fabric(accelerator="cpu", devices=1), Net()
    model, optimizer = fabric.setup(net, torch.optim.AdamW(net.parameters()))
    guard = guarded and surefoot.Guard(model, optimizer, on_fault="skip", directory=None)
    for batch in guard.watch(batches) if guard else batches:
        optimizer.zero_grad()
        fabric.backward(loss_fn(model, batch))
        fabric.clip_gradients(model, optimizer, max_norm=1.0)  # by default it raises on a NaN
        optimizer.step()
    return state_of(net, optimizer.optimizer), guard


def test_the_default_clipping_survives_a_skip_and_names_are_the_users_own():
    faults = {1: "input", 2: "backward"}
    batches = make_batches(4, faults)
    state, guard = train(batches, guarded=True)
    assert state == train(without(batches, faults), guarded=False)[0]
    assert [(i.step, i.diagnosis.samples) for i in guard.incidents] == [(1, [2]), (2, [2])]
    assert guard.incidents[1].diagnosis.lineno == line_of("backward culprit")
    assert "_forward_module" not in repr(guard.incidents)
