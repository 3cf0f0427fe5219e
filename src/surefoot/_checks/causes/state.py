"""State that is spoiled: by something other than training, or in the hands of the loop."""

from surefoot._checks.evidence import Evidence
from surefoot._checks.jumps import find_jump
from surefoot._checks.updates import misfit
from surefoot._checks.weights import AfterPartOfUpdate, FromCopy
from surefoot._checks.wording import listed, sentences
from surefoot._records import RootCause
from surefoot._records.explanation import as_sentence
from surefoot._state.optimizer import parameters_of

_STEPS_AFTER_NEW_STATE = 10


def carried_state(e: Evidence) -> RootCause | None:
    if e.hint.mechanism != "carried_state":
        return None
    confirmed = bool(e.diagnosis.reproduced)
    if e.diagnosis.phase == "parameter":
        trained, reset = parameters_of(e.history.optimizer), e.state_reset(e.batch)
        outcome = None if e.experiments.is_in_step else e.experiments.run(e.batch, observer=reset, gradients_of=trained)
        if outcome and not outcome.is_finite:
            return None
        confirmed = outcome is not None
    name = e.input_name(e.diagnosis.path or "") or e.diagnosis.tensor
    evidence = sentences(f"A bad step has left NaN or infinity in {name}.", e.hint.explanation)
    return RootCause(kind="carried_state", evidence=evidence, fix=as_sentence(e.hint.fix), confirmed=confirmed)


def bad_weights(e: Evidence) -> RootCause | None:
    """No update has been found to blame, as for a frozen weight, or one from a checkpoint."""
    if e.hint.mechanism != "bad_weights":
        return None
    return RootCause(
        kind="bad_weights",
        names=(str(e.diagnosis.tensor),),
        evidence=sentences(f"The model itself holds the bad values, in {e.diagnosis.tensor}.", e.hint.explanation),
        fix=as_sentence(e.hint.fix),
        confirmed=bool(e.diagnosis.reproduced),
    )


def weights_changed(e: Evidence) -> RootCause | None:
    history = e.history
    if not e.was_calm or not (jump := find_jump(history, e.metrics.step)):
        return None
    if misfit(history.optimizer, e.largest_earlier_grad_norm):
        return None
    batch, usual, rise = e.batch, e.trend.level, e.own_rise
    if e.good_batches and e.weights_fail:
        batch, usual, rise = e.good_batches.batch, e.good_batches.then, e.good_batches.rise
    restored = None
    if (copy := history.sampled_weights) and copy.step <= jump.since:
        restored = e.loss_of(batch, FromCopy("sampled_weights", tuple(sorted(jump.parameters.tolist()))))
    if restored is None and e.weights_fail is False and not jump.is_enormous:
        return None
    if restored is not None and not restored - usual < min(rise / 2, 10 * e.trend.margin):
        return None
    names = history.names(jump.parameters)
    return RootCause(
        kind="weights_changed",
        names=names,
        evidence=sentences(
            f"Something other than the optimizer has changed {listed(names)} after step {e.shown(jump.since)}.",
            jump.evidence,
            None if e.weights_fail is False else e.on_good_batches,
            None if restored is None else f"With the earlier values put back, the loss is {restored:.4g}.",
        ),
        fix="Look for code that resets, loads, prunes or swaps these weights, such as a callback. If there is none, "
        "test the device's memory. Resume from a checkpoint.",
        confirmed=restored is not None,
    )


def state_does_not_fit(e: Evidence) -> RootCause | None:
    history, step = e.history, e.metrics.step
    if e.weights_fail is False and e.diagnosis.phase != "optimizer":
        return None
    since, how = history.state_replaced or (None, "")
    is_new = since is not None and step - since <= _STEPS_AFTER_NEW_STATE
    # Once the loss has risen, the gradients that went into the state are no longer ordinary.
    found = misfit(history.optimizer, e.largest_earlier_grad_norm, is_new=is_new) if e.was_calm else None
    if not found and not (is_new and how == "emptied" and e.weights_fail and not e.lr_before_rise):
        return None
    names = dict(zip(map(id, history.layers.parameters), history.layers.names, strict=True))
    undone = None
    if found and e.good_batches and e.knows_last_update and e.weights_fail:
        # The same learning rate with state that fits, so that a rate which is too high would fail here too.
        undone = e.loss_of(e.good_batches.batch, AfterPartOfUpdate(1 / found.excess))
    confirmed = bool(found and undone is not None and e.good_batches and undone - e.good_batches.then < e.harmful_rise)
    return RootCause(
        kind="optimizer_state",
        names=tuple(names[id(p)] for p in found.parameters if id(p) in names) if found else (),
        evidence=sentences(
            "The optimizer's state does not fit the weights.",
            found and found.evidence,
            f"It was found {how} at step {e.shown(since or 0)}{', and the loss rose right after' * (not e.is_fault)}."
            if is_new
            else None,
            e.on_good_batches,
            f"With an update of the usual size, that loss is {undone:.4g}." if confirmed else None,
        ),
        fix="Restore the weights and the optimizer's state from the same checkpoint, in float32 and with the "
        "parameters in the same order. Or start with a new optimizer, and warm up again.",
        confirmed=confirmed,
    )
