"""Rows are found in lists, beside data from elsewhere and in streams, with their ids and their datasets."""

import sys
from collections import namedtuple

import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits as bce
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from surefoot import Guard
from surefoot._data import RowTracker, matching, merge_rows
from tests.data.runs import shown
from tests.data.test_rows import Files, N, Ragged, blame, named, pad, sort_and_pad, table, truth

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:This process .* fork")


@pytest.fixture
def tracker():
    tracker = RowTracker()
    yield tracker
    tracker.close()


def images():
    """Images of three channels and unequal sizes, filled with their index, each with an id and boxes, or none."""
    sizes = [(3, 4 + n % 3, 4) for n in range(N)]
    return [
        (
            torch.full(size, n + 0.5),
            {"boxes": torch.rand((1 + n % 2) * (n != 5), 4), "image_id": torch.tensor([900 + n])},
        )
        for n, size in enumerate(sizes)
    ]


def zipped(rows):
    return tuple(zip(*rows, strict=True))


def indices_of(batch):
    return [int(image.flatten()[0]) for image in batch]


LISTS = {
    "zipped": (zipped, lambda batch: batch),
    "as they are": (list, zipped),
    "in a dict": (lambda rows: dict(zip("xy", map(list, zipped(rows)), strict=True)), lambda b: (b["x"], b["y"])),
    "sorted": (lambda rows: zipped(sorted(rows, key=lambda row: row[0].numel())), lambda batch: batch),
    "reversed by the loop": (zipped, lambda batch: (batch[0][::-1], batch[1][::-1])),
    "cast by the loop": (zipped, lambda batch: ([image.double() for image in batch[0]], batch[1])),
}


@pytest.mark.parametrize("size", [1, 2, 3, 4])
@pytest.mark.parametrize(("collate", "unpack"), LISTS.values(), ids=LISTS)
def test_samples_in_lists_are_traced_with_their_ids(tracker, collate, unpack, size):
    for batch in DataLoader(images(), size, shuffle=True, collate_fn=collate):
        x, targets = unpack(batch)
        inputs = {"images": list(x), "boxes": [target["boxes"] for target in targets]}
        for fields in ({"batch_size": size}, {}):
            rows = blame(tracker, inputs, *range(size), **fields).rows
            assert [(row.index, row.id) for row in rows] == [(n, 900 + n) for n in indices_of(x)]


@pytest.mark.parametrize("size", [2, 3])
def test_lists_of_images_and_of_masks_that_look_alike(tracker, size):
    for x, masks in DataLoader([(image, -image) for image, _ in images()], size, shuffle=True, collate_fn=zipped):
        assert named(tracker, {"x": list(x), "masks": list(masks)}, size, batch_size=size) == indices_of(x)


def test_a_reordered_list_that_could_also_be_three_stacked_fields_is_not_guessed_at(tracker):
    for x in DataLoader([image for image, _ in images()], 3, collate_fn=list):
        assert named(tracker, x[::-1], 3, batch_size=3) == [None, indices_of(x)[1], None]


def test_the_loop_may_stack_a_list_or_split_a_stack_but_not_mix_it(tracker):
    for rows in DataLoader(list(table()), 4, shuffle=True, collate_fn=list):
        assert named(tracker, torch.stack(rows), 4) == truth(torch.stack(rows))
    for x, y in DataLoader(TensorDataset(table(), torch.arange(N)), 4, shuffle=True):
        assert named(tracker, {"x": [row.clone() for row in x], "y": y}, 4, batch_size=4) == truth(x)
        assert named(tracker, {"x": list(x / 2 + x.flip(0) / 2), "y": y}, 4, batch_size=4) == [None] * 4


def test_a_row_is_not_taken_for_padding_after_the_row_before_it(tracker):
    rows = [torch.arange(3.0), torch.full((3,), torch.nan)]
    for x in DataLoader(rows, 2, collate_fn=lambda rows: torch.cat(rows)[None]):
        found = blame(tracker, x, 0)
        assert (found.dataset_indices, found.batch_indices) == (None, [0, 1])


def test_a_collate_function_that_kept_the_order_once_is_not_trusted_to_keep_it(tracker):
    for x in DataLoader(Ragged(), batch_sampler=[[0, 5, 10], [2, 1, 0], [0, 1, 2]], collate_fn=sort_and_pad):
        assert named(tracker, x, 3) == truth(x)


@pytest.mark.parametrize("phase", ["input", None])
def test_each_sample_is_blamed_on_the_loader_whose_value_is_bad(tracker, phase):
    first, second = table(), table(N + 4) + 50
    first[1, 2], second[3, 2] = torch.nan, torch.inf
    batches, others = iter(DataLoader(first, 4)), iter(DataLoader(second, 4))
    inputs = {"a": next(batches), "b": next(others), "noise": torch.randn(4, 2)}
    found = blame(tracker, inputs, 1, 2, 3, phase=phase, path=phase and "a")
    assert [(row.sample, row.index, row.dataset) for row in found.rows] == [
        (1, 1, "Tensor (12 rows)"),
        (3, 3, "Tensor (16 rows)"),
    ]
    assert "By dataset: row 1 of Tensor (12 rows); row 3 of Tensor (16 rows)." in str(found)


class Critic(nn.Linear):
    def forward(self, x):
        return super().forward(x / x.std(1, keepdim=True))


def train_gan(data, spoil_noise=False, together=False):
    torch.manual_seed(0)
    generator, critic = nn.Linear(3, 6, bias=False), Critic(6, 1)
    optimizer = torch.optim.Adam(critic.parameters())
    ones, zeros = torch.ones(8, 1), torch.zeros(8, 1)
    noises = list(torch.randn(4, 8, 3).clone().unbind())
    if spoil_noise:
        noises[1][5] = 0
    with Guard([generator, critic], optimizer, on_fault="skip", directory=None) as guard:
        for real, noise in zip(DataLoader(data, 8), noises, strict=True):
            fake = generator(noise).detach()
            optimizer.zero_grad()
            if together:
                bce(critic(torch.cat([real, fake])), torch.cat([ones, zeros])).backward()
            else:
                (bce(critic(real), ones) + bce(critic(fake), zeros)).backward()
            optimizer.step()
    return guard


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("value", [0.0, torch.nan])
def test_the_bad_real_sample_of_a_gan_is_named(value, together):
    data = torch.randn(32, 6)
    data[13] = value
    assert train_gan(data, together=together).bad_samples == {13: 1}


def test_the_real_sample_beside_bad_noise_is_not():
    guard = train_gan(torch.randn(32, 6), spoil_noise=True)
    assert (guard.incidents[0].diagnosis.samples, guard.bad_samples) == ([5], {})


class Stream(IterableDataset):
    BAD = (5, 20, 21, 22, 23, 37)

    def __iter__(self):
        for n in range(40):
            yield {"x": torch.tensor([n / 40, torch.nan if n in self.BAD else 1.0]), "uid": f"u{n}"}


def train_on(*loaders, accumulate=1, **options):
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with Guard(model, optimizer, on_fault="skip", max_skip_share=1, **options) as guard:
        for loader in loaders:
            for number, batch in enumerate(loader, start=1):
                model(batch["x"]).square().mean().backward()
                if number % accumulate == 0:
                    optimizer.step()
                    optimizer.zero_grad()
    return guard


@pytest.mark.parametrize("accumulate", [1, 8])
def test_every_bad_item_of_a_stream_is_listed(accumulate, caplog):
    guard = train_on(DataLoader(Stream(), 5), accumulate=accumulate)
    listed = [(row["stream_position"], row["id"], row["dataset"]) for row in shown()["bad_rows"]]
    assert listed == [(n, f"u{n}", "Stream (a stream)") for n in Stream.BAD]
    assert all(f"'u{n}'" in caplog.text for n in Stream.BAD)
    assert guard.bad_samples == {}


def stack_by_hand(rows):
    return {"x": torch.stack([row["x"] for row in rows]), "uid": [row["uid"] for row in rows]}


def test_items_that_cannot_be_counted_are_listed_by_their_place_in_a_batch():
    train_on(DataLoader(Stream(), 6, collate_fn=stack_by_hand))
    listed = [(row["batch_number"], row["batch_position"], row["id"]) for row in shown()["bad_rows"]]
    assert listed == [(n // 6, n % 6, f"u{n}") for n in Stream.BAD]


class Points(Files):
    def __init__(self, seed):
        self.x = torch.rand(N, 2, generator=torch.Generator().manual_seed(seed))
        self.x[5, 0] = torch.nan

    def __getitem__(self, index):
        return {"x": self.x[index]}


def test_two_datasets_of_one_type_and_length_are_kept_apart(caplog):
    first, second = DataLoader(Points(0), 4), DataLoader(Points(1), 4)
    guard = train_on(first, second, first)
    listed = [(row["dataset"], row["index"], row["failures"]) for row in shown()["bad_rows"]]
    assert listed == [("Points (12 rows)", 5, 2), ("Points #2 (12 rows)", 5, 1)]
    assert "row 5 of Points (12 rows), 2 times; row 5 of Points #2 (12 rows), once." in caplog.text
    assert guard.bad_samples == {5: 3}
    merged = merge_rows(*[guard.incidents[0].diagnosis, [each.diagnosis for each in guard.incidents]])
    assert [row.dataset for row in merged.rows] == ["Points (12 rows)", "Points #2 (12 rows)"]


def test_a_dataset_that_is_built_again_is_the_same_one_and_the_next_shard_is_not(tracker):
    def name(seed):
        for batch in DataLoader(Points(seed), N):
            return blame(tracker, batch, 5).rows[0].dataset
        return None

    assert [name(0), name(0), name(1)] == ["Points (12 rows)", "Points (12 rows)", "Points #2 (12 rows)"]


def test_a_dataset_is_named_after_the_scripts_variable(tracker, monkeypatch):
    data, loader = Points(0), DataLoader(Points(1), 4)
    monkeypatch.setattr(sys.modules["__main__"], "train_set", data, raising=False)
    monkeypatch.setattr(sys.modules["__main__"], "extra", loader, raising=False)
    for each, name in [(DataLoader(data, 4), "train_set"), (loader, "extra.dataset")]:
        for batch in each:
            assert f"Rows are counted in {name} (Points, 12 rows)." in str(blame(tracker, batch, 0))


class Holding(Files):
    def __init__(self, **attributes):
        vars(self).update(attributes)


Record = namedtuple("Record", "x docId")
IDS = [f"d{n}" for n in range(N)]


@pytest.mark.parametrize(
    ("dataset", "expected"),
    [
        ([{"x": x, "label_id": 1, "idx": 0, "id": f"d{n}"} for n, x in enumerate(table())], IDS),
        ([{"x": x, "label_id": 1, "review_id": n} for n, x in enumerate(table())], list(range(N))),
        ([{"x": x, "label_id": 1, "valid": 1} for x in table()], [None] * N),
        ([Record(x, f"d{n}") for n, x in enumerate(table())], IDS),
        (Holding(ids=IDS), IDS),
        (Holding(frame=pd.DataFrame({"id": range(N), "score": 0.5})), list(range(N))),
        (Holding(ids=IDS, order=list(range(N))[::-1]), [None] * N),
        (Holding(prompt_ids=[[7, 8]] * N), [None] * N),
    ],
    ids=["string", "integer", "of a class", "named tuple", "list", "data frame", "reordered", "tokens"],
)
def test_every_row_gets_its_id_and_only_if_wanted(tracker, dataset, expected):
    for batch in DataLoader(dataset, N):
        found = blame(tracker, batch, *range(N))
        assert [row.id for row in found.rows] == expected
        assert (f"row 11 (id {expected[-1]!r})" in str(found)) == (expected[-1] is not None)
        assert [row.id for row in blame(tracker, batch, *range(N), show=False).rows] == [None] * N


def test_a_batch_that_concatenates_its_rows_shows_their_text(tracker):
    rows = [{"x": x, "text": f"review number {n}"} for n, x in enumerate(table())]
    for x in DataLoader(rows, 2, collate_fn=lambda rows: torch.cat([row["x"] for row in rows])[None]):
        found = blame(tracker, x, 0)
    assert "Sample 0: row 10: text='review number 10' | row 11: text='review number 11'" in str(found)
    assert found.dataset_indices is None


@pytest.mark.parametrize("change", [lambda x: x, torch.clone, torch.Tensor.exp], ids=["same", "copied", "unknown"])
def test_the_work_does_not_grow_with_the_batches_that_are_kept(tracker, change, monkeypatch):
    compared = []
    equal = matching._equal
    monkeypatch.setattr(matching, "_equal", lambda *pair: compared.append(1) or equal(*pair))
    batches = iter(DataLoader(TensorDataset(table(1600), torch.ones(1600, 3)), 8))
    *_, (x, mask) = batches
    found = blame(tracker, {"x": change(x), "mask": mask.clone()}, 1, batch_size=8)
    assert found.dataset_indices == (None if change is torch.Tensor.exp else [1593])
    assert len(compared) <= 4  # two inputs against the two entries of one batch


reads = []


class Counted(Ragged):
    def __getitem__(self, index):
        reads.append(index)
        return super().__getitem__(index)


def test_once_the_order_is_known_only_the_bad_rows_are_read_again(tracker):
    batches = iter(DataLoader(Counted(), 6, collate_fn=pad))
    blame(tracker, next(batches), 0)
    x = next(batches)
    reads.clear()
    assert blame(tracker, x, 2, show=False).dataset_indices == reads == [8]
