import pytest
import torch

from surefoot._recovery.stores import InMemorySnapshotStore


def test_a_snapshot_reuses_the_memory_of_the_one_it_evicts():
    store, live = InMemorySnapshotStore(), {"a": torch.zeros(3), "b": [torch.zeros(3), torch.zeros(2, 2).t()]}
    for step in (0, 1):
        store.put(step, live, evict=[])
    evicted = [store.get(0)["a"], *store.get(0)["b"]]
    live["a"] += 1
    live["b"][1] += torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    store.put(2, live, evict=[0])
    newest = [store.get(2)["a"], *store.get(2)["b"]]
    assert {tensor.data_ptr() for tensor in newest} == {tensor.data_ptr() for tensor in evicted}
    assert [tensor.tolist() for tensor in newest] == [[1, 1, 1], [0, 0, 0], [[1, 2], [3, 4]]]
    assert store.get(1)["a"].tolist() == [0, 0, 0]


@pytest.mark.gpu
def test_a_snapshot_of_a_gpu_is_pinned_and_does_not_sync():
    store, live = InMemorySnapshotStore(), {"a": torch.zeros(1 << 20, device="cuda")}
    store.put(0, live, evict=[])
    torch.cuda.set_sync_debug_mode("error")
    try:
        live["a"] += 1
        store.put(1, live, evict=[0])
        live["a"] += 1
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert store.get(1)["a"].is_pinned()
    assert store.get(1)["a"].unique().tolist() == [1]


@pytest.mark.gpu
def test_pinned_memory_is_counted_at_its_real_size_and_little_is_wasted():
    sizes = [50257 * 8, *[8 * 768 * 3, 8 * 768, 768, 3] * 12] * 3
    store, live = InMemorySnapshotStore(), [torch.full((size,), float(size), device="cuda") for size in sizes]
    store.put(0, live, evict=[])
    blocks = {copy.untyped_storage().data_ptr(): copy.untyped_storage().nbytes() for copy in store.get(0)}
    rounded_up = sum(1 << (size - 1).bit_length() for size in blocks.values())
    assert store.bytes_of(live) == rounded_up < 1.05 * 4 * sum(sizes)
    assert [copy.unique().tolist() for copy in store.get(0)] == [[size] for size in sizes]
