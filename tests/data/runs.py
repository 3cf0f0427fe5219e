"""A dataset with corrupt rows, and loops over it. Run as a module, it checks the rows on several ranks."""

import json
from contextlib import redirect_stdout
from datetime import timedelta
from io import StringIO

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from surefoot import Guard
from surefoot._cli import main
from tests.distributed.launching import run_scenarios

BAD, EPOCHS = 13, 3


def rows(bad=(BAD,)):
    """Rows with finite values, of which the bad ones make the model divide 0 by 0."""
    data = torch.rand(32, 4, generator=torch.Generator().manual_seed(0)) + 0.5
    data[list(bad)] = 0
    return [{"x": x, "labels": x[:1] / 4, "id": 100 + index} for index, x in enumerate(data)]


class Regressor(nn.Linear):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(4, 1)

    def forward(self, x, labels):
        return {"loss": (super().forward(x / x.sum(1, keepdim=True)) - labels).square().mean()}


def train(loader, *, watch=False, accumulate=1, wrap=lambda model: model, epochs=EPOCHS, **options):
    model = wrap(Regressor())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with Guard(model, optimizer, on_fault="skip", max_skip_share=1, **options) as guard:
        for epoch in range(epochs):
            if isinstance(loader.sampler, DistributedSampler):
                loader.sampler.set_epoch(epoch)
            for number, batch in enumerate(guard.watch(loader) if watch else loader, start=1):
                batch = {key: batch[key].to(next(model.parameters()).dtype) for key in ("x", "labels")}
                model(batch["x"], batch["labels"])["loss"].backward()
                if number % accumulate == 0:
                    optimizer.step()
                    optimizer.zero_grad()
    return guard


def train_accelerated(*, skip=0, **loader_options):
    from accelerate import Accelerator, DataLoaderConfiguration

    configuration = DataLoaderConfiguration(**loader_options)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2, dataloader_config=configuration)
    model = Regressor()
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.SGD(model.parameters(), lr=0.01), DataLoader(rows(), 4, shuffle=not skip)
    )
    with Guard(model, optimizer, on_fault="skip", max_skip_share=1, directory=None) as guard:
        for _ in range(EPOCHS):
            for batch in accelerator.skip_first_batches(loader, skip) if skip else loader:
                with accelerator.accumulate(model):
                    accelerator.backward(model(batch["x"], batch["labels"])["loss"])
                    optimizer.step()
                    optimizer.zero_grad()
    return guard


def shown(directory="incidents"):
    with redirect_stdout(StringIO()) as output:
        assert main(["show", directory, "--json"]) == 0
    return json.loads(output.getvalue())


def _every_rank_counts_the_row(watch):
    loader, directory = DataLoader(rows(), 4, sampler=DistributedSampler(rows())), f"incidents-{watch}"
    guard = train(loader, watch=watch, wrap=nn.parallel.DistributedDataParallel, directory=directory)
    assert guard.bad_samples == {BAD: EPOCHS}
    dist.barrier()
    assert shown(directory)["bad_samples"] == {str(BAD): EPOCHS}


def _two_ranks_fail_in_one_step(_):
    loader = DataLoader(rows(bad=(12, 13)), 4, sampler=DistributedSampler(rows(), shuffle=False))
    guard = train(loader, wrap=nn.parallel.DistributedDataParallel, directory=None)
    assert guard.bad_samples == {12: EPOCHS, 13: EPOCHS}


class _Stream(IterableDataset):
    def __iter__(self):
        return iter(rows())


def _each_rank_lists_the_items_of_its_own_stream(_):
    train(DataLoader(_Stream(), 4), wrap=nn.parallel.DistributedDataParallel, directory="streams")
    dist.barrier()
    listed = [(row["dataset"], row["stream_position"], row["failures"]) for row in shown("streams")["bad_rows"]]
    assert listed == [(f"_Stream (a stream on rank {rank})", BAD, EPOCHS) for rank in (0, 1)]


def _accelerate_shards(options):
    assert train_accelerated(**options).bad_samples == {BAD: EPOCHS}


def _accelerate_dispatch_names_no_other_row(_):
    guard = train_accelerated(dispatch_batches=True)
    assert guard.counts["skips"] == EPOCHS
    assert set(guard.bad_samples) <= {BAD}


SCENARIOS = {
    "ddp": (_every_rank_counts_the_row, False),
    "ddp with watch": (_every_rank_counts_the_row, True),
    "two ranks at once": (_two_ranks_fail_in_one_step, None),
    "streams": (_each_rank_lists_the_items_of_its_own_stream, None),
    "accelerate": (_accelerate_shards, {}),
    "accelerate with split batches": (_accelerate_shards, {"split_batches": True}),
    "accelerate after a resume": (_accelerate_shards, {"skip": 1}),
    "accelerate with dispatch": (_accelerate_dispatch_names_no_other_row, None),
}

if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    run_scenarios(SCENARIOS)
