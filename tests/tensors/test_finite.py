import math
from collections import OrderedDict, UserDict, deque, namedtuple
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from surefoot import NonFiniteError, all_finite, enforce_finite
from tests.devices import not_on_standin

NAN, INF = math.nan, math.inf
REAL = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
EIGHT_BIT = [getattr(torch, name) for name in dir(torch) if name.startswith("float8_")]


def error_for(tree, **options):
    assert not all_finite(tree)
    with pytest.raises(NonFiniteError) as caught:
        enforce_finite(tree, **options)
    return caught.value


@given(
    dtype=st.sampled_from([*REAL, torch.complex64, torch.complex128]),
    shape=st.lists(st.sampled_from([1, 2, 7, 70]), max_size=3),
    transposed=st.booleans(),
    large=st.booleans(),
    bad=st.lists(st.tuples(st.integers(0, 10**6), st.sampled_from([NAN, INF, -INF])), max_size=3),
)
def test_agrees_with_isfinite(dtype, shape, transposed, large, bad):
    tensor = torch.full(shape, torch.finfo(dtype).max if large else 0.5, dtype=dtype)
    for place, value in bad:
        tensor.view(-1)[place % tensor.numel()] = value
    if transposed:
        tensor = tensor.permute(tuple(reversed(range(tensor.dim()))))
    if not bad:
        assert all_finite(tensor)
        assert enforce_finite(tensor) is tensor
        return
    error = error_for(tensor)
    assert list(error.index) == (~tensor.isfinite()).nonzero()[0].tolist()
    assert error.nan == tensor.isnan().sum()
    assert (error.posinf, error.neginf) == (tensor.real.isposinf().sum(), tensor.real.isneginf().sum())


@pytest.mark.parametrize("dtype", EIGHT_BIT, ids=str)
def test_every_eight_bit_value_is_judged_exactly(dtype):
    values = torch.arange(256, dtype=torch.uint8).view(dtype)
    assert [all_finite(value) for value in values] == values.float().isfinite().tolist()
    assert error_for(values).index == (int((~values.float().isfinite()).nonzero()[0]),)


@pytest.mark.parametrize("dtype", REAL, ids=str)
def test_only_the_elements_of_a_view_count(dtype):
    tensor = torch.ones(9000, 2, dtype=dtype)
    tensor[8999, 1] = NAN
    assert all_finite(tensor[:, 0])
    assert error_for(tensor[:, 1]).index == (8999,)


def test_conjugate_with_a_bad_imaginary_part():
    error = error_for(torch.tensor([1j, complex(1, INF)]).conj())
    assert (error.index, error.value, error.neginf) == ((1,), complex(1, -INF), 1)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr])
@not_on_standin
def test_sparse_tensors_give_the_dense_index(layout):
    def sparse(dense):
        return dense.to_sparse(layout=layout, blocksize=(2, 2) if layout == torch.sparse_bsr else None)

    dense = torch.eye(4) * 3e38
    assert all_finite(sparse(dense))
    dense[3, 1] = -INF
    assert error_for(sparse(dense)).index == (3, 1)


def test_nested_tensors_give_the_row():
    rows = torch.nested.nested_tensor([torch.ones(2), torch.tensor([1, 2, NAN])], layout=torch.jagged)
    assert error_for(rows).index == (1, 2)


@pytest.mark.parametrize(
    "tree",
    [
        *(torch.empty(0, 3, dtype=dtype) for dtype in REAL),
        torch.arange(3),
        torch.tensor(True),
        nn.LazyLinear(3),
        [10**400, Fraction(1, 3), Decimal("1e999"), 1e308, 2j, "nan", None, object()],
        np.array([]),
        np.array(["nan"]),
        np.full(9, np.finfo(np.longdouble).max),
        np.ma.masked_invalid([1, NAN]),
        [torch.full((3,), 3e38)] * 200,
    ],
)
def test_finite_things_pass(tree):
    assert all_finite(tree)


@pytest.mark.parametrize(
    ("value", "index"),
    [
        (NAN, ()),
        (complex(0, INF), ()),
        (Decimal("-Infinity"), ()),
        (np.float16(INF), ()),
        (np.array([[1, 2], [NAN, 4]], dtype=np.float32), (1, 0)),
        (np.array([INF, 1, 2])[::-1], (2,)),
        (np.array([1, NAN], dtype=">f4"), (1,)),
        (np.array([np.finfo(np.longdouble).max, -INF], dtype=np.longdouble), (1,)),
        (np.broadcast_to(np.array([1, complex(0, NAN)]), (2, 2)), (0, 1)),
    ],
)
def test_numbers_and_arrays_are_checked(value, index):
    assert error_for(value).index == index


def test_the_message_gives_path_index_value_and_counts():
    @dataclass
    class Frame:
        depth: object

    tree = {"a": [1.0, namedtuple("Pair", "left right")(0, Frame(torch.tensor([[0, -INF], [NAN, NAN]])))]}
    assert str(error_for(tree)) == (
        "a.1.right.depth is -inf at index [0, 1]. Shape [2, 2], float32: 2 NaN, 0 +inf, 1 -inf."
    )


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: UserDict(k=x),
        lambda x: OrderedDict(k=x).values(),
        lambda x: deque([x]),
        lambda x: {x},
        lambda x: (y for y in [x]),
        lambda x: np.array([None, x], dtype=object),
        lambda x: np.array([(1, x)], dtype=[("id", "i4"), ("x", "f4")]),
    ],
)
def test_every_container_is_entered(wrap):
    assert all_finite(wrap(1.0))
    assert not all_finite(wrap(NAN))


def test_a_container_may_hold_itself():
    tree = []
    tree += [tree, NAN]
    assert error_for(tree).path == "1"


def test_an_object_that_cannot_be_entered_does_not_pass_silently():
    with pytest.raises(TypeError, match="cannot look inside a object"):
        all_finite(object())


def test_modules_and_optimizers():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(3, 2)).sum().backward()
    optimizer.step()
    assert all_finite([model, optimizer])
    model[1].running_var[1] = INF
    optimizer.state[model[0].bias]["exp_avg_sq"][0] = NAN
    assert error_for(model).path == "1.running_var"
    assert error_for(optimizer).path == "state.1.exp_avg_sq"


def test_the_workspace_table_goes_on_past_an_unreadable_tensor():
    workspace = {
        "[red]big\x1b": torch.full((9,), 3e38),
        "ghost": torch.empty(2, device="meta"),
        "x": np.array([INF]),
    }
    assert str(error_for(NAN, workspace=workspace)).splitlines()[2:] == [
        "workspace     shape  dtype    values",
        r"[red]big\x1b  [9]    float32  finite",
        "ghost         [2]    float32  unreadable: a tensor on the meta device has no values",
        "x             [1]    float64  1 +inf",
    ]


def test_the_first_bad_index_of_a_long_tensor():
    tensor = torch.zeros(3, 300_000)
    tensor[2, 299_999] = tensor[1, 280_000] = NAN
    error = error_for(tensor)
    assert (error.index, error.nan) == ((1, 280_000), 2)
