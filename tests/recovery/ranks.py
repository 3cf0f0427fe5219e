"""Runs on every rank under torchrun."""

import math
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power_sgd
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

from tests.distributed.launching import run_scenarios
from tests.guard.rigs import plain
from tests.recovery.runs import Run, mlp


def error_feedback(errors, bucket):
    gradients = bucket.buffer().add_(errors.get(bucket.index(), 0))
    errors[bucket.index()] = gradients - gradients.half()
    return allreduce_hook(None, bucket)


HOOKS = {
    "PowerSGD": lambda: (power_sgd.PowerSGDState(None, start_powerSGD_iter=2), power_sgd.powerSGD_hook),
    "error feedback": lambda: ({}, error_feedback),
}


def one_bad_batch_costs_one_step(build_hook):
    run = Run(DistributedDataParallel(mlp(64)), on_fault="skip", on_divergence="ignore")
    run.model.register_comm_hook(*build_hook())
    run.train(5).train(1, scale=math.nan if dist.get_rank() == 1 else 1).train(5)
    assert [(incident.step, incident.action) for incident in run.guard.incidents] == [(5, "skip")]


def an_average_on_one_rank_alone_is_restored(folder):
    run = Run(DistributedDataParallel(mlp()), snapshot_directory=folder)
    average = AveragedModel(run.model.module)
    if dist.get_rank() == 0:
        run.after_update = lambda: average.update_parameters(run.model)
    assert run.train(35).roll_back().restored_step == 20
    assert average.n_averaged == (20 if dist.get_rank() == 0 else 0)


def sharded_extra_state_and_frozen_weights(folder):
    model, other = mlp(3000), fully_shard(mlp())
    model[0].requires_grad_(False)
    run = Run(fully_shard(model), extra_state=[other], snapshot_directory=folder, on_divergence="ignore").train(25)
    expected = plain(other.state_dict())
    other[0].weight.data.add_(1)
    assert run.train(10).roll_back().restored_step == 20
    assert run.is_back_at(20)
    assert plain(other.state_dict()) == expected


SCENARIOS = {f"one_bad_batch_costs_one_step[{name}]": (one_bad_batch_costs_one_step, h) for name, h in HOOKS.items()}
for scenario in (an_average_on_one_rank_alone_is_restored, sharded_extra_state_and_frozen_weights):
    SCENARIOS[f"{scenario.__name__}[memory]"] = scenario, None
    SCENARIOS[f"{scenario.__name__}[disk]"] = scenario, scenario.__name__

if __name__ == "__main__":
    torch.set_num_threads(1)
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    run_scenarios(SCENARIOS)
