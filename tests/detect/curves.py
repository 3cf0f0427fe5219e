"""Made-up loss curves whose events are known, and a way to run a detector over rows."""

import random

from surefoot._detect import Detector


def falling(steps, *, seed=0, noise=0.02):
    """Return losses that fall from 10 to about 3, as a language model's do."""
    generator = random.Random(seed)
    return [2.5 + 7.5 / (1 + step / 20) ** 0.6 + generator.gauss(0, noise) for step in range(steps)]


def scaled(losses, factor, start, stop=None):
    """Return the losses with a stretch of them multiplied."""
    stretch = range(len(losses))[start:stop]
    return [loss * factor if step in stretch else loss for step, loss in enumerate(losses)]


def events_in(rows, detector=None):
    detector = detector or Detector()
    return [event for row in rows if (event := detector.update(*row))]


def kinds(events):
    return [event.kind for event in events]


def failures(events):
    return [event for event in events if event.kind != "spike"]
