"""Published loss curves, with model-labelled windows in which their events should be found."""

import json

import pytest

from surefoot._logs import read_runs
from tests.detect.curves import events_in


@pytest.fixture(scope="module")
def curves(shared):
    labels = json.loads((shared / "curves" / "expected.json").read_text())
    read = {name: read_runs(shared / "curves" / name)[0] for name in labels}
    return [
        (name, list(zip(curve.steps, curve.losses, curve.grad_norms, strict=True)), labels[name])
        for name, curve in read.items()
    ]


def steps_of(kind, rows):
    return [event.step for event in events_in(rows) if event.kind == kind]


def test_each_curve_gives_its_labelled_events_and_no_others(curves):
    for name, rows, label in curves:
        for kind, (low, high) in label.items():
            (step,) = steps_of(kind, rows)
            assert low <= step <= high, name
        if not label:
            assert events_in(rows) == [], name


@pytest.mark.parametrize("part", [slice(None, None, 2), slice(1, None, 2), slice(100, None), slice(250, None)])
def test_thinning_or_cropping_a_curve_keeps_its_verdict(curves, part):
    for name, rows, label in curves:
        low, high = label.get("divergence", (None, None))
        if low is None:
            assert steps_of("divergence", rows[part]) == [], name
        elif rows[part][0][0] < low:
            (step,) = steps_of("divergence", rows[part])
            assert low <= step <= high, name
