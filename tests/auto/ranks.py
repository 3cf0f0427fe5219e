"""Runs under `torchrun -m surefoot run`, and so never imports surefoot."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from tests.auto.programs import data, mlp, unit


def train(model, optimizer, steps, bad=None):
    for step in range(steps):
        optimizer.zero_grad()
        model(unit(data(step == bad))).square().mean().backward()
        optimizer.step()
    return all(getattr(p, "to_local", p.detach)().isfinite().all() for p in model.parameters())


model = mlp()
optimizer = torch.optim.AdamW(model.parameters())
model(data(False))  # before there are other ranks
dist.init_process_group("gloo")
rank, results = dist.get_rank(), {}
if rank == 0:
    probe = mlp()
    of_probe = torch.optim.Adagrad(probe.parameters())
    model(data(False))
results["ddp"] = train(DistributedDataParallel(model), optimizer, 3, bad=0 if rank == 1 else None)
if rank == 0:
    train(probe, of_probe, 2)

sharded = fully_shard(mlp())
results["fsdp2"] = train(sharded, torch.optim.SGD(sharded.parameters()), 4, bad=0 if rank == 1 else None)

uneven = DistributedDataParallel(mlp())
of_uneven = torch.optim.RMSprop(uneven.parameters())
train(uneven, of_uneven, 1)
with Join([uneven]):
    results["join"] = train(uneven, of_uneven, 1 + rank)

wrapped = DistributedDataParallel(mlp())
of_wrapped = torch.optim.Adamax(wrapped.parameters())
if rank == 0:
    train(wrapped.module, of_wrapped, 2)
results["first"] = train(wrapped, of_wrapped, 2)
if rank == 0:
    of_wrapped.step()
    train(wrapped.module, torch.optim.NAdam(wrapped.parameters()), 2)


def exits_on_the_reduced_loss(model):
    optimizer = torch.optim.Rprop(model.parameters())
    for step in range(2):
        terms = {"size": model(unit(data((step, rank) == (1, 1)))).square().mean()}
        total = torch.stack(list(terms.values())).detach()
        dist.all_reduce(total)
        if not total.isfinite():
            sys.exit(1)
        terms["size"].backward()
        optimizer.step()


try:
    exits_on_the_reduced_loss(DistributedDataParallel(mlp()))
except SystemExit as leaving:
    found = leaving.surefoot_incident.diagnosis
    results["exit"] = (found and (found.op, len(found.samples))) == [None, ("div", 1)][rank]

dist.barrier()
dist.destroy_process_group()
results["alone"] = train(model, optimizer, 2 + rank, bad=1)
Path(f"rank{rank}.json").write_text(json.dumps(results))
