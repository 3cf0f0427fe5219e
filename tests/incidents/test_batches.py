import dataclasses
import enum
import json
import math
import os
from collections import OrderedDict, UserDict, namedtuple
from pathlib import Path
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch.nn.utils.rnn import pack_sequence

from surefoot import IncidentError
from surefoot._incidents.archive import Archive, read_archive

pytestmark = pytest.mark.filterwarnings("ignore:.*(beta|prototype|experimental)")

FILE = Path("batch.safetensors")
CPU = torch.device("cpu")
GRID = torch.arange(24.0).reshape(4, 6)
Pair = namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True, slots=True)
class Frames:
    x: torch.Tensor
    y: list[str]


class Graph:
    def __init__(self, x, y):
        self.x, self.y = x, y

    def degree(self):
        return 2


def round_trip(batch):
    archive = Archive(batch)
    archive.write(FILE)
    assert FILE.stat().st_size <= archive.nbytes
    return read_archive(FILE, CPU)


plain = st.none() | st.booleans() | st.integers() | st.floats() | st.complex_numbers() | st.text() | st.binary()
keys = st.text(st.characters(), max_size=3) | st.integers() | st.sampled_from(["type", "__metadata__", (1, 2)])
trees = st.recursive(
    plain | st.builds(torch.arange, st.integers(0, 3)),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(keys, inner),
    max_leaves=10,
)


@given(trees)
def test_plain_trees_come_back_exactly(batch):
    assert repr(round_trip(batch)) == repr(batch)


@pytest.mark.parametrize(
    "value",
    [
        {1, 2},
        slice(1, None, 2),
        range(3),
        Path("scans/1.png"),
        torch.Size([2, 3]),
        torch.bfloat16,
        CPU,
        np.float32(1.5),
        np.float64(math.inf),
        np.array([[1, math.nan]], dtype=np.float16),
        np.arange(6).reshape(2, 3).T[::-1],
        np.array(["cat", "dog"]),
        np.array(["2024-01-01"], dtype="datetime64[D]"),
        np.array([(1, 2.0)], dtype=[("id", ">i4"), ("score", "f8")]),
        np.array([[1, 2], None, "x"], dtype=object),
        pack_sequence([torch.ones(2), torch.ones(3)], enforce_sorted=False),
        {"a.b": torch.ones(1), "a": {"b": torch.zeros(1)}},
    ],
    ids=lambda value: type(value).__name__,
)
def test_other_values_keep_their_type(value):
    back = round_trip(value)
    assert (type(back), repr(back)) == (type(value), repr(value))


@pytest.mark.parametrize(
    "make",
    [
        lambda: GRID.T,
        lambda: GRID[1:, ::2],
        lambda: GRID[0].expand(3, 6),
        lambda: GRID[:0],
        lambda: GRID[1, 1],
        lambda: GRID.reshape(1, 2, 3, 4).to(memory_format=torch.channels_last),
        lambda: GRID.clone().requires_grad_() * 2,
        lambda: GRID > 3,
        lambda: GRID.bfloat16(),
        lambda: GRID.to(torch.float8_e4m3fn),
        lambda: (GRID * 1j).conj().T,
        lambda: (GRID * 1j).conj().imag,
        lambda: (GRID * 1j).cdouble(),
        lambda: GRID.to_sparse().requires_grad_(),
        lambda: GRID.to_sparse(1),
        lambda: torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (3,), check_invariants=True),
        lambda: GRID.to_sparse_csr(),
        lambda: GRID.to_sparse_csc(),
        lambda: GRID.to_sparse_bsr((2, 2)),
    ],
)
def test_a_tensor_keeps_its_values_type_layout_and_memory_format(make):
    tensor = make()
    back = round_trip(tensor)
    torch.testing.assert_close(back.to_dense(), tensor.to_dense(), rtol=0, atol=0)
    assert (back.layout, back.requires_grad) == (tensor.layout, tensor.requires_grad)
    if tensor.layout == torch.strided:
        assert back.stride() == tensor.clone().stride()


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_a_nested_tensor_keeps_its_parts(layout):
    back = round_trip(torch.nested.nested_tensor([GRID[:1], GRID[1:]], layout=layout))
    assert back.layout == layout
    torch.testing.assert_close(back.unbind(), (GRID[:1], GRID[1:]))


def test_tensors_that_share_memory_are_stored_and_one_tensor_stays_one():
    ids, labels, inputs, targets = round_trip([GRID, GRID, GRID[:-1], GRID[1:]])
    assert ids is labels
    torch.testing.assert_close((ids, inputs, targets), (GRID, GRID[:-1], GRID[1:]))


def test_a_slice_of_a_dataset_does_not_bring_the_dataset_along():
    Archive(torch.zeros(100_000)[:4]).write(FILE)
    assert FILE.stat().st_size < 1000


@pytest.mark.parametrize(
    "build", [Pair, Frames, Graph, SimpleNamespace, OrderedDict, UserDict, lambda **kw: MappingProxyType(kw)]
)
def test_a_users_container_comes_back_with_attribute_access_and_to(build):
    back = round_trip(build(x=GRID, y=["a.png"]))
    assert torch.equal(back.x, GRID)
    assert back.y == ["a.png"]
    assert back.to(torch.float64).x.dtype == torch.float64
    assert back.x.dtype == torch.float32


def test_containers_keep_the_protocols_of_their_kind():
    pair, frames, mapping = round_trip([Pair(1, 2), Frames(GRID, ["a"]), UserDict(x=1, items=2)])
    assert (tuple(pair), pair[1], pair._replace(x=5).x) == ((1, 2), 2, 5)
    assert dataclasses.replace(frames, y=["b"])["y"] == ["b"]
    assert {**mapping} == dict(mapping.items()) == {"x": 1, "items": 2}


def test_a_tokenizers_output_comes_back_usable():
    transformers = pytest.importorskip("transformers")
    back = round_trip(transformers.BatchEncoding({"input_ids": GRID.long()})).to("cpu")
    assert back.input_ids is back["input_ids"]
    assert list({**back}) == ["input_ids"]


def test_an_enum_of_numbers_or_strings_still_equals_its_value():
    level, split = enum.IntEnum("Level", "LOW HIGH"), enum.Enum("Split", {"TRAIN": "train"}, type=str)
    assert round_trip([level.HIGH, split.TRAIN]) == [level.HIGH, split.TRAIN]


def test_what_was_not_stored_says_so_when_it_is_used():
    back = round_trip({"graph": Graph(GRID, 1), "generator": torch.Generator(), "transform": torch.nn.Linear(2, 2)})
    with pytest.raises(AttributeError, match=r"Graph\.degree was not stored.*batch="):
        back["graph"].degree()
    with pytest.raises(AttributeError, match=r"Linear\.weight was not stored"):
        _ = back["transform"].weight


@pytest.mark.parametrize(
    "node",
    [
        {"type": "os.mkdir", "items": ["made"]},
        {"type": "dtype", "text": "load"},
        {"type": "object", "name": "A", "fields": {"x=__import__('os').mkdir('made')": 1}},
        {"type": "tensor", "key": "absent"},
        {
            "type": "sparse",
            "layout": "torch.sparse_coo",
            "shape": [2],
            "requires_grad": False,
            "items": [
                {"type": "list", "items": [{"type": "list", "items": [99]}]},
                {"type": "list", "items": [1]},
            ],
        },
    ],
)
def test_a_description_outside_the_format_is_an_error_and_runs_nothing(node):
    save_file({}, FILE, {"tree": json.dumps(node)})
    with pytest.raises(IncidentError, match=r"batch\.safetensors: it is truncated or damaged"):
        read_archive(FILE, CPU)
    assert os.listdir() == [FILE.name]


def test_only_tensors_from_an_accelerator_go_to_the_models_device():
    nodes = [{"type": "tensor", "key": d, "device": d, "requires_grad": False} for d in ("cpu", "cuda")]
    tree = json.dumps({"type": "list", "items": nodes})
    save_file({"cpu": torch.ones(1), "cuda": torch.ones(1)}, FILE, {"tree": tree})
    assert [tensor.device.type for tensor in read_archive(FILE, torch.device("meta"))] == ["cpu", "meta"]
    assert [tensor.device.type for tensor in read_archive(FILE, CPU)] == ["cpu", "cpu"]
