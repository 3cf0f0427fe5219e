"""Traces the samples of a failing batch to the rows of the dataset.

`fetches` notes what DataLoaders deliver. At a fault, `matching` finds the step's samples in those batches,
`collation` finds the row behind each, and `previews` describes it. Each answers None unless it has proof.
"""

from surefoot._data.tracker import RowTracker, merge_rows

__all__ = ["RowTracker", "merge_rows"]
