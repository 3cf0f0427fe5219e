import logging
import tempfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from surefoot._tensors.trees import batch_tensors, copy_batch, map_tensors, parse_batch


class Holder:
    def __init__(self, **fields):
        vars(self).update(fields)


scalars = st.one_of(st.integers(), st.text(max_size=2), st.none())
trees = st.recursive(
    scalars | st.integers(0, 9).map(torch.tensor),
    lambda inner: st.lists(inner, max_size=8) | st.tuples(inner, inner) | st.dictionaries(st.text(max_size=2), inner),
)


def tensors_by_hand(tree):
    items = tree.values() if isinstance(tree, dict) else tree if isinstance(tree, (list, tuple)) else ()
    return [tree] if torch.is_tensor(tree) else [tensor for item in items for tensor in tensors_by_hand(item)]


@given(trees)
def test_every_tensor_is_found_and_cloned(tree):
    originals, copy = tensors_by_hand(tree), copy_batch(tree)
    assert list(map(id, batch_tensors(tree))) == list(map(id, originals))
    assert copy == tree
    assert not set(map(id, tensors_by_hand(copy))) & set(map(id, originals))


@pytest.mark.parametrize("ids", [list(range(1000)), [[1, 2]] * 256, [[[0.5] * 8] * 4] * 256, tuple("abc" * 20)])
def test_a_long_list_of_numbers_or_strings_is_one_leaf(ids):
    batch = {"x": torch.ones(2), "ids": ids}
    assert [path for path, _ in parse_batch(batch).leaves()] == ["x", "ids"]
    assert copy_batch(batch)["ids"] == map_tensors(torch.neg, batch)["ids"] == ids


def test_a_tensor_among_many_numbers_or_empty_lists_is_found():
    tensor = torch.ones(2)
    assert batch_tensors([[*range(50), tensor, *range(50)], [[]] * 20 + [[tensor]] + [[]] * 20]) == [tensor, tensor]


def test_editing_a_copy_leaves_the_batch_as_it_was():
    batch = Holder(x=torch.zeros(2), array=np.zeros(2), ids=[[1]] * 20, cache=Holder(layers=[Holder(keys=None)]))
    batch.root = batch
    copy = copy_batch(batch)
    copy.x += 1
    copy.array += 1
    copy.ids[0].append(2)
    copy.cache.layers[0].keys = copy.x
    assert (batch.x.sum(), batch.array.sum(), batch.ids[0], batch.cache.layers[0].keys) == (0, 0, [1], None)


def test_what_is_not_data_is_passed_on_as_it_is():
    with tempfile.NamedTemporaryFile() as file:
        extras = [torch.nn.Linear(1, 1), logging.getLogger("surefoot"), Holder]
        *copies, copied_file = copy_batch([*extras, file])
        assert list(map(id, copies)) == list(map(id, extras))
        del copied_file
        assert file.write(b"still open")
    assert batch_tensors(extras) == []
