"""A replay refuses just those indices that the CPU's kernels refuse, before any kernel sees them."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from surefoot._replay.kernel_checks import InvalidIndexError, arguments_checked
from tests.devices import counted_syncs

X = torch.arange(12.0).view(4, 3)
ROWS = X[:2].clone()
CALLS = {
    "index": lambda i: X[i],
    "index after a slice": lambda i: X[:, i],
    "index after a mask": lambda i: torch.ones(2, 2, 3)[torch.eye(2, dtype=torch.bool), i],
    "index_put": lambda i: X.clone().index_put_((i,), ROWS),
    "gather": lambda i: X.gather(1, i[None]),
    "scatter": lambda i: X.scatter(0, i[:, None], 1.0),
    "scatter_add": lambda i: X.scatter_add(-1, i[None], ROWS),
    "scatter_reduce": lambda i: X.scatter_reduce(0, i[:, None], ROWS, "amax"),
    "index_select": lambda i: X.index_select(1, i),
    "index_add": lambda i: X.index_add(0, i, ROWS),
    "index_copy": lambda i: X.index_copy(0, i, ROWS),
    "index_reduce": lambda i: X.index_reduce(0, i, ROWS, "mean"),
    "index_fill": lambda i: X.index_fill(0, i, 0),
    "take": lambda i: X[0].take(i),
    "put": lambda i: X[0].put(i, torch.ones(2)),
    "embedding": lambda i: F.embedding(i, X),
    "embedding_bag": lambda i: F.embedding_bag(i[None], X),
    "cross_entropy": lambda i: F.cross_entropy(ROWS, i, ignore_index=-5),
    "cross_entropy of images": lambda i: F.cross_entropy(ROWS[..., None, None], i[:, None, None]),
    "multi_margin_loss": lambda i: F.multi_margin_loss(ROWS, i),
    "multilabel_margin_loss": lambda i: F.multilabel_margin_loss(X[:1, :2], i[None]),
    "max_unpool": lambda i: F.max_unpool1d(X[:1, :2], i[None], 2),
    "masked_scatter": lambda i: X.masked_scatter(8 + i[0] < X, torch.ones(3)),
    "repeat_interleave": lambda i: ROWS.repeat_interleave(i.abs() % 3, dim=0, output_size=2),
}


def error_of(call, indices):
    try:
        call(indices)
    except (IndexError, RuntimeError) as error:
        return error
    return None


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@given(st.lists(st.integers(-6, 6), min_size=2, max_size=2))
def test_the_check_agrees_with_the_kernel(call, values):
    is_refused = error_of(call, indices := torch.tensor(values)) is not None
    with arguments_checked():
        assert isinstance(error_of(call, indices), InvalidIndexError if is_refused else type(None))


@pytest.mark.gpu
def test_on_an_accelerator_indexing_is_checked_with_one_sync_and_no_failed_kernel():
    x, good, bad = X.cuda().requires_grad_(), torch.tensor([0, -4]).cuda(), torch.tensor([0, 4]).cuda()

    def run():
        with arguments_checked():
            sum(x[indices].sum() for indices in [good] * 50 + [bad]).backward()

    with counted_syncs() as syncs, pytest.raises(InvalidIndexError, match=r"index was given 4, which is out of range"):
        run()
    assert syncs.total() == 1


def test_a_sparse_tensor_which_torch_does_not_check_is_checked_too():
    with arguments_checked(), pytest.raises(InvalidIndexError, match=r"given 3, which is out of range \(0 to 2\)"):
        torch.sparse_coo_tensor([[0, 1], [2, 3]], [1.0, 1.0], (4, 3), check_invariants=False)
