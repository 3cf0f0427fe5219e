"""Skip a step on every rank when one rank's batch is bad. Run: torchrun --nproc-per-node=2 torchrun_fsdp2.py"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F

import surefoot


def batches(rank, device):
    generator = torch.Generator().manual_seed(rank)
    for step in range(40):
        x = torch.randn(32, 16, generator=generator)
        if (rank, step) == (1, 12):
            x[17] = 0
        yield x.to(device), x[:, :4].argmax(1).to(device)


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)

    guard = surefoot.Guard(model, optimizer, on_fault="skip")
    for x, y in batches(dist.get_rank(), device):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x / x.norm(dim=1, keepdim=True)), y)
        loss.backward()
        optimizer.step()

    if dist.get_rank() == 0:
        for incident in guard.incidents:
            print(f"Step {incident.step}: {incident.action}, began on ranks {incident.ranks}")
        print(f"Last loss: {loss.item():.2f}")
    dist.barrier()  # gloo can abort a process that exits right after a collective on its tensors
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
