"""Judges one rise of the loss by how high it goes and how long it stays."""

from dataclasses import dataclass

from surefoot._detect.baseline import Baseline

# A rise lasts while its high rows outnumber the others. These are the leads at which the guard stops taking
# snapshots, and at which the rise can be a divergence.
_VOTES_TO_UNSETTLE = 3
_VOTES_TO_DIVERGE = 8
_MOST_VOTES = 16
_SPARSE_VOTES, _SPARSE_STEPS = 4, 500  # fewer rows will do for a deep rise if they lie far apart

# Damage is the rise, in divergence thresholds, times steps: a half for 100 steps will do, or a twentieth for 1,000.
_DAMAGE_TO_DIVERGE = 50.0
_MOST_DAMAGE_A_STEP = 3.0
_LONGEST_GAP = 50  # a row of a sparse log speaks for no more steps than this

# A young run cannot wait long. Only a deep rise counts for more, since warm restarts make shallow ones.
_DEEP = 0.3
_YOUNG_STEPS = 1000
_LARGEST_EARLY_WEIGHT = 4.0

# A spike is this many rows far outside the noise, or one row twice as far.
_ROWS_TO_SPIKE = 3
_ROWS_BEFORE_SPIKES = 15
_ROUGH_STEPS = 500  # bumps are common this early, and the baseline has yet to see one


@dataclass(slots=True)
class LossRise:
    """A stretch in which high rows outnumber the others. The fields are stored in checkpoints."""

    first_step: int
    votes: int = 0  # high rows less the others; the rise is over at zero
    damage: float = 0.0
    spike_rows: int = 0
    peak: float = 0.0
    spiked: bool = False
    diverged: bool = False

    @property
    def is_serious(self) -> bool:
        """Whether this is more than a hard batch or two."""
        return self.votes >= _VOTES_TO_UNSETTLE or self.spiked or self.diverged

    def vote(self, rise: float, threshold: float) -> None:
        """Count a row. A diverged loss must come further down, so that hovering at the threshold is one event."""
        high = rise > (threshold / 2 if self.diverged else threshold)
        self.votes = min(self.votes + 1, _MOST_VOTES) if high else self.votes - 1

    def becomes_divergence(self, rise: float, baseline: Baseline, *, step: int, gap: int, age: int) -> bool:
        """Add the damage of a row that comes `gap` steps after the last, in a run of `age` steps."""
        depth = rise / baseline.divergence_threshold(rise)
        deep = depth > _DEEP
        if deep and age < _YOUNG_STEPS:
            depth *= min(_YOUNG_STEPS / max(age, 1), _LARGEST_EARLY_WEIGHT)
        steps = min(max(gap, 1), _LONGEST_GAP)
        self.damage = max(self.damage + min(depth, _MOST_DAMAGE_A_STEP) * steps, 0.0)
        votes = _SPARSE_VOTES if deep and step - self.first_step >= _SPARSE_STEPS else _VOTES_TO_DIVERGE
        self.diverged = self.votes >= votes and self.damage >= _DAMAGE_TO_DIVERGE
        return self.diverged

    def becomes_spike(self, rise: float, baseline: Baseline, *, age: int, large_gradient: bool) -> bool:
        """Weigh a row's height. One with a `large_gradient` counts twice."""
        if self.spiked:
            return False
        spike_threshold, single_step_threshold = baseline.spike_thresholds()
        # The cap keeps one great spike from hiding the next.
        self.peak = max(self.peak, min(rise, 0.75 * single_step_threshold))
        if rise > (2 * spike_threshold if age < _ROUGH_STEPS else spike_threshold):
            self.spike_rows += 2 if large_gradient else 1
        if baseline.rows >= _ROWS_BEFORE_SPIKES:
            self.spiked = rise > single_step_threshold or self.spike_rows >= _ROWS_TO_SPIKE
        return self.spiked
