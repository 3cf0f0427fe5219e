"""torch.compile, NCCL and cuDNN. Elsewhere than on a GPU, the nearest thing runs, so that these tests stay right."""

import math
import threading
import time
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from surefoot import Guard, check_gradients
from surefoot._compat.dispatch import Call
from surefoot._distributed.ranks import Ranks
from tests.devices import STANDIN, every_device
from tests.distributed.launching import with_cpu_streams

QUIET = {"on_fault": "skip", "directory": None}


def train(device, wrap, bad_steps=(), *, guarded=True, accumulate=1):
    torch.manual_seed(0)
    model = wrap(nn.Sequential(nn.Linear(8, 32), nn.LayerNorm(32), nn.Linear(32, 1)).to(device))
    optimizer, batches = (
        torch.optim.AdamW(model.parameters(), lr=0.01),
        [[torch.randn(16, 8) for _ in range(accumulate)] for _ in range(8)],
    )
    for step in bad_steps:
        batches.insert(step, [x.clone() for x in batches[0]])
        batches[step][0][3, 0] = math.nan
    for parameter in model.parameters() if accumulate > 1 else ():  # a graph may not own what is accumulated
        parameter.grad = torch.zeros_like(parameter)
    with Guard(model, optimizer, **QUIET) if guarded else nullcontext() as guard:
        for micro_batches in batches:
            optimizer.zero_grad(set_to_none=accumulate == 1)
            for x in micro_batches:
                model(x.to(device)).square().mean().backward()
            optimizer.step()
    weights = [(p.full_tensor() if hasattr(p, "full_tensor") else p).tolist() for p in model.parameters()]
    return weights, guard and [(incident.step, incident.diagnosis.samples) for incident in guard.incidents]


@every_device
@pytest.mark.parametrize(("mode", "accumulate"), [("default", 1), ("reduce-overhead", 1), ("reduce-overhead", 2)])
def test_a_compiled_model_is_guarded(device, mode, accumulate):
    def compiled(model):
        torch.compiler.reset()
        return torch.compile(model, **{"mode": mode} if device == "cuda" and not STANDIN else {"backend": "aot_eager"})

    expected, _ = train(device, compiled, guarded=False, accumulate=accumulate)
    assert train(device, compiled, [1, 6], accumulate=accumulate) == (expected, [(1, [3]), (6, [3])])


@pytest.fixture
def one_rank(device, tmp_path):
    if device == "cuda" and STANDIN:
        pytest.skip("the stand-in has no collectives")
    with_cpu_streams()
    dist.init_process_group("nccl" if device == "cuda" else "gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    dist.barrier()
    time.sleep(0.2)  # gloo's threads need the GIL to free their tensors, and torch 2.6 holds it while it joins them
    dist.destroy_process_group()


def sharded(model):
    return fully_shard(model, mesh=dist.init_device_mesh(next(model.parameters()).device.type, (1,))) or model


@every_device
@pytest.mark.parametrize("wrap", [DistributedDataParallel, sharded])
def test_a_parallel_model_is_guarded_on_one_rank(device, one_rank, wrap):
    assert train(device, wrap, [1, 6]) == (train(device, wrap, guarded=False)[0], [(1, [3]), (6, [3])])


@every_device
def test_the_guards_own_collectives_carry_a_nan_and_an_object(device, one_rank, monkeypatch):
    ranks = Ranks(None, torch.zeros(1, device=device).device)
    ranks.size = 2  # one rank would not communicate
    means = ranks.mean(
        {"bad": torch.tensor(math.nan, device=device), "known": 4.0, "row": torch.ones(2, device=device)}
    )
    assert (math.isnan(means["bad"]), means["known"], means["row"]) == (True, 2.0, [0.5, 0.5])
    assert 0 < ranks.timeout < math.inf
    ranks.members = [0, 1]
    assert ranks.gather("finding")[0] == "finding"


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(4, 16, num_layers=2, dropout=0.5, batch_first=True), nn.Linear(16, 1)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


def recurrent_loss(model, batch):
    return (model(batch[0]) - batch[1]).square().mean()


@pytest.mark.gpu
@pytest.mark.parametrize("checks_gradients", [False, True])
def test_an_rnns_dropout_goes_on_as_if_there_had_been_no_replay(checks_gradients):
    def train(replays):
        torch.manual_seed(0)
        model = Recurrent().cuda()
        model.head.bias.register_hook(lambda _: threading.current_thread() and None)  # as logging does
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with Guard(model, optimizer, replays=replays, **QUIET) as guard:
            for step in range(6):
                x, y = torch.randn(8, 3, 4), torch.randn(8, 1)
                y[2] = math.nan if step == 2 else 1
                if replays and checks_gradients and step == 3:
                    assert check_gradients(model, (x.cuda(), y.cuda()), recurrent_loss)
                optimizer.zero_grad()
                recurrent_loss(model, (x.cuda(), y.cuda())).backward()
                optimizer.step()
        assert [incident.diagnosis.samples for incident in guard.incidents] == [[2] if replays else None]
        return torch.cat([parameter.flatten() for parameter in model.parameters()]), torch.cuda.get_rng_state()

    torch.testing.assert_close(train(replays=5), train(replays=0), rtol=0, atol=1e-6)


def test_a_replay_puts_back_the_state_of_cudnns_dropout():
    state = torch.zeros(1)
    assert Call(torch.ops.aten._cudnn_rnn.default, (), {"dropout_state": state}).written() == [state]
