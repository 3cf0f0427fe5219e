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
