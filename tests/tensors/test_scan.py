import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from surefoot import NonFiniteError, all_finite, enforce_finite
from surefoot._distributed.ranks import Ranks, collective_device
from surefoot._tensors import scan
from tests.devices import not_on_standin

CPU = torch.device("cpu")
DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.float8_e5m2, torch.complex64, torch.int32]


class Opaque(torch.Tensor):
    """Implements no operation, as quantized subclasses implement few."""

    def __new__(cls, scale):
        return cls._make_wrapper_subclass(cls, (3, 5))

    def __init__(self, scale):
        self.codes, self.scale = torch.ones(15, dtype=torch.int8), torch.tensor([scale])

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(func)

    def __repr__(self):
        return "Opaque"


class Tagged(torch.Tensor):
    pass


@given(
    st.lists(
        st.tuples(
            st.sampled_from(DTYPES),
            st.sampled_from([(), (0,), (3,), (2, 3), (70, 70)]),
            st.sampled_from([torch.Tensor.t, torch.Tensor.detach, lambda t: t.as_subclass(Tagged)]),
        ),
        max_size=6,
    )
)
def test_square_sum_reads_every_floating_value_once(kinds):
    tensors = [view(torch.full(shape, 2).to(dtype)) for dtype, shape, view in kinds]
    expected = 4 * sum(math.prod(shape) for dtype, shape, _ in kinds if dtype is not torch.int32)
    assert float(scan.square_sum(tensors)) == pytest.approx(expected, rel=1e-2)
    assert float(scan.finite_check_sum(tensors)) == 0


@not_on_standin
def test_unusual_tensors_are_read_or_passed_over():
    tensors = [Opaque(2.0), torch.eye(3).to_sparse(), torch.empty(9, device="meta"), nn.UninitializedParameter()]
    assert float(scan.square_sum(tensors)) == pytest.approx(4 + 3)
    assert all_finite(tensors)
    assert scan.which_finite([*tensors, Opaque(math.nan)]) == [True] * 4 + [False]
    with pytest.raises(NonFiniteError, match=r"^weight is inf\.$"):
        enforce_finite({"weight": Opaque(math.inf)})


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_the_exact_check_tells_large_values_from_bad_ones(bad):
    large = [torch.full((9,), 3e38), torch.empty(0), torch.full((2,), 1e300, dtype=torch.float64)]
    assert float(scan.square_sum(large)) == math.inf
    assert float(scan.finite_check_sum(large)) == 0
    assert math.isnan(scan.finite_check_sum([*large, torch.tensor([1, bad])]))


@pytest.mark.parametrize("fill", [0, 1, 60000])
@pytest.mark.parametrize("place", [0, 3_000_000, -1])
def test_a_long_float16_tensor_is_read_to_its_end(fill, place):
    tensor = torch.full((4_200_001,), fill, dtype=torch.float16)
    assert all_finite(tensor)
    tensor[place] = -math.inf
    assert not all_finite(tensor)


def test_slots_keep_their_names_order_and_shapes():
    slots = {"b": True, "vector": torch.arange(3).half(), "a": torch.tensor(4.0), "none": torch.ones(0), "c": 5.0}
    expected = {"b": 1, "vector": [0, 1, 2], "a": 4, "none": [], "c": 5}
    assert Ranks(None, CPU).mean(slots) == expected
    stacked = scan.stack(list(slots.values()), CPU)
    assert (stacked.dtype, stacked.tolist()) == (torch.float32, [1, 0, 1, 2, 4, 5])
    assert scan.unstack(stacked.tolist(), slots.values()) == list(expected.values())


@pytest.mark.parametrize(
    ("backends", "model", "expected"),
    [
        ("cuda:nccl", "cuda:3", "cuda:3"),
        ("cuda:nccl", "cpu", "cuda"),
        ("cpu:gloo,cuda:nccl", "cpu", "cpu"),
        ("cuda:nccl,cpu:gloo", "meta", "cpu"),
    ],
)
def test_collectives_use_a_device_that_the_backend_has(backends, model, expected):
    assert collective_device(backends, torch.device(model)) == torch.device(expected)
