"""Traces the samples of a failing batch to the rows of the dataset.

`fetches` notes what DataLoaders deliver. At a fault, `matching` finds the step's inputs in those batches, `blame`
chooses among them, `collation` finds the row behind each sample, and `names`, `columns` and `previews` describe it.
None of them answers without proof.
"""

from surefoot._data.blame import Fails
from surefoot._data.tracker import RowTracker, merge_rows

__all__ = ["Fails", "RowTracker", "merge_rows"]
