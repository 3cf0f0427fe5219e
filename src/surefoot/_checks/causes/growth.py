"""Values that grow without limit, although no single update is too large."""

import math

import numpy as np

from surefoot._checks.evidence import Evidence
from surefoot._checks.weights import FromCopy
from surefoot._checks.wording import listed, sentences
from surefoot._records import RootCause

# Beyond this a softmax puts all its weight on one position, and passes no gradient.
_SATURATED_LOGIT = 100.0
# How many times larger a module's output must have become.
_GROWTH_FACTOR = 3.0
# A loss that has fallen this far below zero has no lower bound.
_UNBOUNDED_LOSS = 1e12


def unbounded_loss(e: Evidence) -> RootCause | None:
    """A lower learning rate would only delay this."""
    lowest = min((metrics.loss for metrics in e.trend.recent if metrics.loss is not None), default=0.0)
    if not (e.is_fault and -math.inf < lowest < -_UNBOUNDED_LOSS):
        return None
    return RootCause(
        kind="growth",
        evidence=f"The loss had fallen to {lowest:.3g}: larger outputs lower it without limit.",
        fix="Bound the loss from below: normalise the outputs or add a penalty on their size. Check the loss's sign.",
    )


def steady_growth(e: Evidence) -> RootCause | None:
    history = e.history
    samples = [sample for sample in history.layers.samples if np.isfinite(sample.weight_norm).all()]
    if len(samples) < 6 or e.good_batches is None or e.unprovoked_jump is not None:
        return None
    norms = np.array([sample.weight_norm for sample in samples])
    is_steady = (norms[-1] >= norms[-3]) & (norms[-3] > norms[-6]) & (norms[-1] > 1.02 * norms[0])
    if not (growing := history.names(is_steady & history.is_matrix)):
        return None
    now = e.activations()
    for module, logit in sorted(now.attention_logits.items(), key=lambda pair: -pair[1]):
        if logit > _SATURATED_LOGIT and any(name.startswith(module) for name in growing):
            return RootCause(
                kind="growth",
                names=(module,),
                evidence=sentences(
                    f"The attention logits of {listed([module])} have reached {logit:.3g} as its weights grew, so its "
                    "softmax is saturated.",
                    e.on_good_batches,
                ),
                fix="Normalise the queries and keys, or cap the logits. Weight decay delays it.",
            )
    if not (first := history.first_weights):
        return None
    then = e.activations(FromCopy("first_weights")).outputs
    factors = {name: size / then[name] for name, size in now.outputs.items() if then.get(name)}
    if (most := max(factors.values(), default=0.0)) < _GROWTH_FACTOR:
        return None
    # Outputs grow in a healthy run too, but they level off.
    calm = e.activations(FromCopy("calm_weights")).outputs if history.calm_weights else then
    if all(size < 1.3 * calm.get(name, math.inf) for name, size in now.outputs.items()):
        return None
    names = tuple(name for name, factor in factors.items() if name and factor > math.sqrt(most)) or ("",)
    return RootCause(
        kind="growth",
        names=tuple(filter(None, names)),
        evidence=sentences(
            f"Activations grow steadily, and no single update overshoots. On the same batch, the largest output of "
            f"{listed(names[:1])} has gone from {then[names[0]]:.3g} at step {e.shown(first.step)} to "
            f"{now.outputs[names[0]]:.3g}, and the most that any output has grown is {most:.3g} times.",
            e.on_good_batches,
        ),
        fix="Add a normalisation layer there, or weight decay. If the targets come from the model itself, bound them.",
    )
