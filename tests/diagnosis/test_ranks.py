from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from surefoot import diagnose
from tests.diagnosis.steps import batch_with_blanks, once, standardised_loss


def distance_loss(model, batch):
    return model(batch[0]).square().sum(1).sqrt().mean()


def wrapped(kind):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8, bias=False), nn.Linear(8, 3, bias=False))
    if kind == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    mesh = init_device_mesh("cpu", (2,))
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def traced(model, batch, loss_fn):
    return once(model, batch, loss_fn, optimizers=[torch.optim.AdamW(model.parameters())])


def run_rank(rank, folder):
    store = f"file://{folder}/store"
    dist.init_process_group("gloo", store, timedelta(seconds=60), world_size=2, rank=rank)
    batch, answers = batch_with_blanks(*[5] * rank), {}
    for kind in ("ddp", "fsdp"):
        model = wrapped(kind)
        found = [
            traced(model, batch, standardised_loss),
            traced(model, batch, distance_loss),
            traced(model, batch_with_blanks(), distance_loss),
            diagnose(model, batch, standardised_loss),
        ]
        answers[kind] = [one and (one.phase, one.op, one.samples) for one in found]
    torch.save(answers, f"{folder}/{rank}.pt")
    dist.barrier()  # gloo aborts if one of its threads frees a tensor while Python is exiting
    dist.destroy_process_group()


@pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")
def test_only_the_rank_that_made_the_value_claims_it(tmp_path, capfd):
    torch.multiprocessing.spawn(run_rank, (str(tmp_path),), nprocs=2)
    forward, backward = ("forward", "div", [5]), ("backward", "SqrtBackward0", [5])
    for kind in ("ddp", "fsdp"):
        assert torch.load(tmp_path / "0.pt")[kind] == [None] * 4
        assert torch.load(tmp_path / "1.pt")[kind] == [forward, backward, None, forward]
    assert "Tracing failed" not in capfd.readouterr().err
