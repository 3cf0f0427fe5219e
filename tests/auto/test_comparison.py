"""Drawn programs, each run with and without `auto()`. `--programs N` sets how many."""

import collections
import io
import logging
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from unittest import mock

import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from torch import nn

import surefoot
from surefoot._incidents import read_runs
from tests.auto import drawn_programs as parts
from tests.guard.rigs import seed_everything, state_of

RUNS = st.builds(
    parts.Run,
    layer=st.sampled_from(list(parts.LAYERS)),
    hook=st.just("none") | st.sampled_from(list(parts.HOOKS)),
    loss=st.sampled_from(list(parts.LOSSES)),
    loader=st.sampled_from(list(parts.LOADERS)),
    optimizer=st.sampled_from(list(parts.OPTIMIZERS)),
    scheduler=st.sampled_from(list(parts.SCHEDULERS)),
    gradient_step=st.sampled_from(list(parts.GRADIENT_STEPS)),
    event=st.sampled_from(parts.EVENTS),
    batch_size=st.sampled_from([1, 2, 7, 32]),
    accumulation=st.sampled_from([1, 1, 3]),
    steps=st.sampled_from([12, 60, 150]),
    uses_bf16=st.sampled_from([False, False, True]),
    evaluates=st.booleans(),
    in_thread=st.sampled_from([False, False, False, True]),
)
PROGRAMS = st.sampled_from([1, 1, 1, 2, 3]).flatmap(lambda runs: st.lists(RUNS, min_size=runs, max_size=runs))


class Result(NamedTuple):
    #: Each run's weights, optimizer state, schedule and final RNG state. As text, since NaN does not equal itself.
    states: list[str]
    output: str
    forward_passes: int
    is_finite: bool


def result_of(program):
    # A counter that the model could reach would itself keep the guard from replaying.
    passes, states, is_finite = [], [], True
    with mock.patch.object(nn.Identity, "forward", lambda _, x: passes.append(None) or x):
        seed_everything()
        with redirect_stdout(io.StringIO()) as output:
            for run in program:
                trained = run()
                states.append(repr(state_of(*trained)))
                is_finite &= surefoot.all_finite(trained)
    return Result(states, output.getvalue(), len(passes), is_finite)


def unguarded_result_of(program):
    try:
        return result_of(program)
    except (ValueError, RuntimeError) as error:
        if "constraint" not in str(error) and "between 0 and 1" not in str(error):  # how torch rejects a NaN
            raise
        return Result([], "", 0, is_finite=False)


@contextmanager
def messages():
    """Yield all that surefoot says or records meanwhile."""
    logger, records = logging.getLogger("surefoot"), []
    handler, level = logging.Handler(), logger.level
    handler.emit = records.append
    logger.addHandler(handler), logger.setLevel(logging.INFO)
    try:
        yield records
    finally:
        logger.removeHandler(handler), logger.setLevel(level)


def compare(program):
    """Hold a program to the promises, and return which of them applied."""
    expected = unguarded_result_of(program)
    with TemporaryDirectory() as folder:
        with messages() as records, surefoot.auto(directory=folder, on_incident=str) as session:
            guarded = result_of(program)
        runs, errors = read_runs(Path(folder))
    assert len(runs) >= len(program)
    assert not errors
    assert "guarded Net" in str(session)
    assert not [record.exc_info for record in records if record.exc_info]
    if not expected.is_finite:
        assert guarded.is_finite
        return "fault"
    assert "skipped" not in str(session)
    assert guarded.states == expected.states
    assert guarded.output == expected.output
    reasons = [record for record in records if record.levelno > logging.INFO or "replays: " in record.getMessage()]
    if not reasons:
        assert guarded.forward_passes == expected.forward_passes
        return "nothing to say"
    return "replayed to explain" if guarded.forward_passes > expected.forward_passes else "warned without a replay"


@pytest.mark.timeout(0)
@pytest.mark.parametrize("half", [0, 1])  # so that two cores can share a long run
def test_a_program_is_never_worse_off_under_auto(auto, request, half):
    outcomes, failures = collections.Counter(), []

    @seed(half)
    @settings(
        max_examples=request.config.getoption("--programs") // 2,
        phases=[Phase.generate],
        suppress_health_check=[HealthCheck.too_slow],
    )
    @given(PROGRAMS)
    def check(program):
        try:
            outcomes[compare(program)] += 1
        except AssertionError as error:
            failures.append(f"{program}\n{error}")

    check()
    print(dict(outcomes))
    assert not failures, "\n\n".join(failures)
    assert len(outcomes) == 4


def test_a_nan_that_the_optimizer_repairs_runs_no_hook_again(auto):
    run = parts.Run(
        layer="none",
        hook="prints activations",
        loss="regression",
        loader="slices",
        optimizer="own",
        scheduler="none",
        gradient_step="none",
        event="missing value",
        batch_size=7,
        accumulation=1,
        steps=12,
        uses_bf16=False,
        evaluates=False,
        in_thread=False,
    )
    assert compare([run]) == "warned without a replay"
