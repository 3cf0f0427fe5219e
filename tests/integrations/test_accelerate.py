"""Accelerate counts micro-batches itself, so a replay must leave its count where it was."""

import pytest

from tests.guard.rigs import make_batches, without
from tests.integrations.entry_points import AccelerateRun


@pytest.mark.parametrize("index", range(8))
def test_a_fault_anywhere_is_skipped_exactly_though_the_last_window_is_short(index):
    batches = make_batches(8, {index: "forward"})
    expected = AccelerateRun(accumulate=3).train(without(batches, [index], 3), epochs=2).state()
    run = AccelerateRun(guard={}, accumulate=3).train(batches, epochs=2)
    assert run.state() == expected
    assert [(i.step, i.diagnosis.samples) for i in run.incidents] == [(index // 3, [2]), (3 + index // 3, [2])]


def test_the_guard_goes_into_accelerates_checkpoints():
    run = AccelerateRun(guard={}).train(make_batches(3, {1: "input"}))
    run.accelerator.register_for_checkpointing(run.guarded)
    run.accelerator.save_state("saved")
    fresh = AccelerateRun(guard={}).train(make_batches(1))
    fresh.accelerator.register_for_checkpointing(fresh.guarded)
    fresh.accelerator.load_state("saved")
    assert fresh.guarded.counts == run.guarded.counts
    assert [incident.step for incident in fresh.incidents] == [1]
