"""The row behind a sample is named where that can be proven, and never wrongly."""

import gc
import random
import time
import weakref
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Subset,
    TensorDataset,
    WeightedRandomSampler,
    dataloader,
    default_collate,
)

from surefoot import Diagnosis
from surefoot._data import RowTracker

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:This process .* fork")

N = 12


@pytest.fixture
def tracker():
    tracker = RowTracker()
    yield tracker
    tracker.close()


def table(n=N):
    """Rows whose first value is their index."""
    return torch.arange(float(n))[:, None] + torch.linspace(0, 0.5, 3)


def blame(tracker, inputs, *samples, show=True, **fields):
    return tracker.add_rows(Diagnosis(samples=list(samples), **fields), inputs, show=show)


def named(tracker, inputs, size, **fields):
    """Return the row that is named for each sample."""
    return [(blame(tracker, inputs, sample, **fields).dataset_indices or [None])[0] for sample in range(size)]


def truth(x):
    return x[:, 0].long().tolist()


class Ragged(Dataset):
    """Rows of different lengths, whose whole part is their index."""

    def __init__(self, noise=0.0):
        self.noise, self.reads, self.generator = noise, 0, np.random.default_rng(0)

    def __len__(self):
        return N

    def __getitem__(self, index):
        self.reads += 1
        noise = self.noise * (self.generator.random() + random.random() + torch.rand(()))
        return index + 0.1 + torch.arange(2 + index * 7 % 5) / 20 + noise


def pad(rows):
    return pad_sequence(rows, batch_first=True)


def sort_and_pad(rows):
    return pad(sorted(rows, key=len))


LOADERS = {
    "shuffled": lambda: DataLoader(table(), 5, shuffle=True),
    "one at a time": lambda: DataLoader(table(), 1, shuffle=True),
    "workers": lambda: DataLoader(table(), 3, shuffle=True, num_workers=2),
    "persistent workers": lambda: DataLoader(table(), 2, shuffle=True, num_workers=1, persistent_workers=True),
    "distributed": lambda: DataLoader(table(), 3, sampler=DistributedSampler(table(), 2, 1)),
    "with replacement": lambda: DataLoader(table(), 6, sampler=WeightedRandomSampler([1] * N, N)),
    "batch sampler": lambda: DataLoader(table(), batch_sampler=[np.array([7, 1]), torch.tensor([3, 9, 4])]),
    "indexed by a list": lambda: DataLoader(table(), None, sampler=BatchSampler(RandomSampler(range(N)), 4, False)),
    "padded": lambda: DataLoader(Ragged(), 4, shuffle=True, collate_fn=pad),
    "sorted": lambda: DataLoader(Ragged(), 4, shuffle=True, collate_fn=sort_and_pad, num_workers=1),
    "dropped": lambda: DataLoader(Ragged(), 4, collate_fn=lambda rows: pad([r for r in rows if int(r[0]) % 3])),
    "augmented": lambda: DataLoader(Ragged(noise=0.1), 4, shuffle=True, collate_fn=pad),
}


@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
def test_every_sample_is_traced_to_its_row(tracker, make):
    loader = make()
    for _ in loader:  # an epoch that is cut short leaves requests behind
        break
    for x in loader:
        assert named(tracker, x, len(x)) == truth(x)


class Slow(Dataset):
    def __len__(self):
        return N

    def __getitem__(self, index):
        time.sleep(0.2 * (index == 0))
        return table()[index]


def test_workers_that_finish_out_of_order(tracker):
    for x in DataLoader(Slow(), 2, num_workers=2, in_order=False):
        assert named(tracker, x, 2) == truth(x)


def test_requests_sent_to_workers_before_the_tracker_are_unknown_and_later_ones_known():
    batches = iter(DataLoader(table(), 2, num_workers=1))
    tracker = RowTracker()
    assert blame(tracker, next(batches), 0) == Diagnosis(samples=[0])
    assert [named(tracker, x, 2) for x in batches] == [[None] * 2, [4, 5], [6, 7], [8, 9], [10, 11]]


def mixup(rows):
    x = default_collate(rows)
    return 0.7 * x + 0.3 * x.flip(0)


def shuffle_and_pad(rows):
    return pad(random.sample(rows, len(rows)))


@pytest.mark.parametrize(
    "loader",
    [
        DataLoader(table(), 4, collate_fn=mixup),
        DataLoader(Ragged(), 4, collate_fn=lambda rows: torch.cat(rows)[None]),
        DataLoader(Ragged(), 4, collate_fn=lambda rows: pad(rows + rows)),
        DataLoader(Ragged(noise=0.1), 4, collate_fn=sort_and_pad),
        DataLoader(Ragged(noise=0.1), 4, collate_fn=shuffle_and_pad),
    ],
    ids=["mixup", "packed", "repeated", "augmented and sorted", "augmented and shuffled"],
)
def test_a_sample_that_is_not_provably_one_row_gets_the_rows_of_its_batch(tracker, loader):
    batches = iter(loader)
    next(batches)
    found = blame(tracker, next(batches), 0)
    assert (found.dataset_indices, found.batch_number, found.batch_indices) == (None, 1, [4, 5, 6, 7])
    assert "made from dataset rows 4, 5, 6 and 7" in str(found)


def test_batches_that_are_time_first_or_lists_or_made_from_text(tracker):
    for x in DataLoader(Ragged(), 4, shuffle=True, collate_fn=pad_sequence):
        assert named(tracker, x, 4, batch_size=4) == truth(x.T)
    pairs = [(row, {"boxes": row[:2, None]}) for row in map(Ragged().__getitem__, range(N))]
    for images, targets in DataLoader(pairs, 4, shuffle=True, collate_fn=lambda rows: tuple(zip(*rows, strict=True))):
        assert named(tracker, (images, targets), 4, batch_size=4) == [int(image[0]) for image in images]
        assert named(tracker, ([image[None] for image in images[::-1]],), 4, batch_size=4) == [None] * 4
    texts = [f"{n} " * (n % 3 + 1) for n in range(1, N)]
    for x in DataLoader(texts, 4, collate_fn=lambda rows: pad([torch.tensor(list(map(int, r.split()))) for r in rows])):
        assert named(tracker, x, len(x)) == [n - 1 for n in truth(x)]


class SortedReads(TensorDataset):
    def __getitems__(self, indices):
        return [self[index] for index in sorted(indices)]


def test_a_dataset_that_reads_a_batch_in_its_own_order(tracker):
    for (x,) in DataLoader(SortedReads(table()), 4, shuffle=True):
        assert named(tracker, x, 4) == truth(x)


CHANGES = {
    "cast": lambda x: x.to(torch.bfloat16),
    "copied": torch.clone,
    "permuted": lambda x: x[torch.tensor([2, 0, 3, 1])],
    "reshaped": lambda x: x.reshape(4, 3, 1).clone(),
    "second half": lambda x: x[2:],
    "first columns": lambda x: x[:, :-1],
    "doubled": lambda x: torch.cat([x, x]),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_rows_are_followed_through_what_a_loop_does_to_a_prefetched_batch(tracker, change):
    batches = iter(DataLoader(table(24), 4, shuffle=True))
    window = [change(next(batches)) for _ in range(5)]
    for _ in DataLoader(table(600) + 0.25, 2):  # an evaluation
        pass
    for x in window:
        assert named(tracker, {"x": x}, len(x)) == truth(x.flatten(1))


def test_samples_that_may_be_mixed_or_come_from_elsewhere_are_unknown(tracker):
    batches, others = iter(DataLoader(TensorDataset(table(), torch.arange(N)), 4)), iter(DataLoader(table() + 50, 4))
    (x, y), _, other = next(batches), next(others), next(others)
    assert named(tracker, (x, y, torch.ones(7)), 4) == [0, 1, 2, 3]
    for inputs in [(x / 2 + x.flip(0) / 2, y), (x.flip(0), y), (x, y, other), (x, y, torch.rand(4, 3)), x + 0.1]:
        assert named(tracker, inputs, 4) == [None] * 4
    assert named(tracker, (x, y, torch.rand(9, 3)), 4, batch_size=9) == [None] * 4
    assert named(tracker, x, 3, batch_size=3) == [None] * 3  # the samples were taken to be on the second axis
    assert named(tracker, (x, y, other), 4, phase="input", path="2") == [4, 5, 6, 7]
    before = x.clone()
    x.copy_(x.flip(0))
    assert named(tracker, (x, y), 4) == [None] * 4
    assert named(tracker, (before, y), 4) == [0, 1, 2, 3]


def test_equal_batches_are_told_apart_only_by_identity(tracker):
    batches = iter(DataLoader(torch.ones(N, 3), 4))
    _, x = next(batches), next(batches)
    assert named(tracker, x, 4) == [4, 5, 6, 7]
    assert named(tracker, x.clone(), 4) == [None] * 4


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 3), min_size=1, max_size=6), st.lists(st.integers(0, 5), min_size=1, max_size=6))
def test_no_rearrangement_by_the_collate_function_and_the_loop_gives_a_wrong_row(in_collate, in_loop):
    tracker = RowTracker()
    batches = iter(
        DataLoader(Ragged(), 4, collate_fn=lambda rows: pad([rows[i] for i in in_collate] if rows[1:] else rows))
    )
    next(batches)
    x = next(batches)[[i % len(in_collate) for i in in_loop]]
    assert named(tracker, x, len(x)) == truth(x)


def test_subsets_also_give_the_index_underneath(tracker):
    for x in DataLoader(Subset(Subset(table(), range(2, N)), [9, 4, 1]), 3):
        found = blame(tracker, x, 1, hint="log computed log(0).")
    assert (found.dataset_indices, found.rows[0].base_index) == ([1], 6)
    assert str(found).splitlines() == [
        "log computed log(0), for dataset row 1 (sample 1 of this batch).",
        "Row 1 of the Subset is row 6 of the dataset underneath.",
    ]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(table())


def test_a_stream_gives_positions_and_says_so(tracker):
    for x in DataLoader(Stream(), 5):
        found = blame(tracker, x, 1)
    assert (found.dataset_indices, found.batch_number, found.rows[0].stream_position) == (None, 2, 11)
    assert "gives no dataset index.\nSample 1 is item 11 of the stream." in str(found)


class Files(Dataset):
    def __init__(self):
        self.samples = [(f"cats/{n}.png", 0) for n in range(N)]

    def __len__(self):
        return N

    def __getitem__(self, index):
        return table()[index]


class Records(Files):
    def __init__(self):
        pass

    def __getitem__(self, index):
        return {"x": table()[index], "id": 100 + index, "text": f"review\n\x1b[2J{index} " + "long " * 99}


@pytest.mark.parametrize(
    ("loader", "expected"),
    [
        (DataLoader(Files(), 4), "samples[1]='cats/1.png'"),
        (DataLoader(Subset(ConcatDataset([table(), Files()]), [0, N + 5]), 2), "samples[5]='cats/5.png'"),
        (DataLoader([(row, f"{n}.wav") for n, row in enumerate(table())], 4), "'1.wav'"),
        (DataLoader(Records(), 4), r"id=101, text='review\n\x1b[2J1 long"),
        (DataLoader(Records(), 4, collate_fn=lambda rows: pad([row["x"] for row in rows])), "id=101, text='review"),
    ],
)
def test_a_row_is_shown_briefly_and_only_if_wanted(tracker, loader, expected):
    batches = iter(loader)
    batch = next(batches)
    (row,) = blame(tracker, batch, 1).rows
    assert row.preview.startswith(expected)
    assert len(row.preview) < 120
    assert blame(tracker, batch, 1, show=False).rows[0].preview is None


def test_looking_at_rows_disturbs_neither_the_dataset_nor_the_rng_state():
    def run(tracker):
        torch.manual_seed(0)
        random.seed(0)
        dataset, seen = Ragged(noise=0.1), []
        for x in DataLoader(dataset, 4, shuffle=True, collate_fn=pad):
            assert tracker is None or blame(tracker, x, 0).dataset_indices
            seen.append(x.tolist())
        return seen, dataset.reads

    assert run(None) == run(RowTracker())


def test_a_dataset_with_an_open_file_is_not_read_again(tracker):
    dataset = Ragged()
    with open(__file__) as dataset.file:
        for x in DataLoader(dataset, 4, collate_fn=pad):
            assert blame(tracker, x, 0).dataset_indices is None
    assert dataset.reads == N


def test_old_batches_and_finished_datasets_are_freed(tracker):
    dataset = TensorDataset(torch.zeros(1, 2**20).expand(40, -1))
    batches, reference = [weakref.ref(x) for (x,) in DataLoader(dataset, 1)], weakref.ref(dataset)
    del dataset
    assert reference() is None
    assert sum(batch() is not None for batch in batches) == 16


def test_no_shared_memory_is_kept_and_copies_of_a_workers_batches_are_still_recognised(tracker):
    batches = iter(DataLoader(table(), 2, num_workers=1))
    pairs = [(weakref.ref(x), x.double()) for x in islice(batches, 5)]
    assert [delivered() is None for delivered, _ in pairs] == [True] * 5
    assert named(tracker, pairs[1][1], 2) == [2, 3]


@pytest.mark.parametrize("size", [1, None])
def test_a_batch_of_one_row_is_that_row_whatever_the_samples_are(tracker, size):
    for x in DataLoader(torch.rand(3, 5, 2), size):
        assert blame(tracker, x, 4, batch_size=5).dataset_indices is not None
    assert blame(tracker, x, 4, batch_size=5).dataset_indices == [2]


def test_the_last_tracker_to_go_restores_the_loader():
    def is_wrapped():
        return hasattr(dataloader._BaseDataLoaderIter._next_index, "__wrapped__")

    gc.collect()
    first, second = RowTracker(), RowTracker()
    first.close()
    assert is_wrapped()
    del second
    assert not is_wrapped()
