"""Leaves the samples that spoil a step out of it.

`search` finds them by replays, starting from `suspects`. `live_pass` swaps the loss of a backward pass that is about
to run for that of the other samples. `whole_step` runs all of a step's passes again, when the fault is only seen at the
update. `_guard/drops.py` decides which of the two is due.
"""

from surefoot._dropping.gradient_edits import GradientEdits
from surefoot._dropping.live_pass import LivePass, PassRepair
from surefoot._dropping.suspects import Memory, Samples
from surefoot._dropping.tally import CommonValues, DroppedShare, RowCount
from surefoot._dropping.whole_step import StepRepair

__all__ = [
    "CommonValues",
    "DroppedShare",
    "GradientEdits",
    "LivePass",
    "Memory",
    "PassRepair",
    "RowCount",
    "Samples",
    "StepRepair",
]
