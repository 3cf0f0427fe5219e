"""Every check of the live guard. A new one is a function and a line here."""

from functools import partial
from operator import attrgetter

from surefoot._checks import (
    fp16,
    loading,
    loss,
    nonfinite,
    optimizer_settings,
    schedulers,
    silent,
    spikes,
    unscaled,
    worsening,
)
from surefoot._checks.causes import computation, data, data_scale, earlier, growth, learning_rate, state
from surefoot._checks.check import Cause, Check, LiesIn, When
from surefoot._checks.wiring import evaluations, losses, outputs, targets, tokens, unused_gradients
from surefoot._records import Rollback
from surefoot._records.verdicts import CAUSE_TITLES, DIVERGENCE

BATCH, WEIGHTS, NEITHER = LiesIn.BATCH, LiesIn.WEIGHTS, LiesIn.NEITHER

_bad_data = partial(Cause, kind="bad_data", rollback=Rollback.WITH_SAME_LR)
_growth = partial(Cause, kind="growth", lies_in=WEIGHTS, rollback=Rollback.WITH_LOWER_LR)
_high_lr = partial(Cause, kind="learning_rate", lies_in=WEIGHTS, rollback=Rollback.WITH_LOWER_LR)
_nondeterministic = partial(Cause, kind="nondeterministic", rollback=Rollback.WITH_SAME_LR)
_overwritten = partial(Cause, lies_in=BATCH | WEIGHTS, shows_at_once=True)
# An overflow may also follow from one bad update, so one rollback is worth trying.
_precision = partial(Cause, kind="precision", lies_in=BATCH | WEIGHTS, rollback=Rollback.ONCE)
_settings = partial(Cause, kind="optimizer_settings", lies_in=WEIGHTS | NEITHER, rollback=Rollback.ONCE)
_stale = partial(Cause, kind="stale_gradients", lies_in=WEIGHTS | NEITHER, rollback=Rollback.NEVER)
_unsafe_op = partial(Cause, kind="unsafe_op", rollback=Rollback.NEVER)

CAUSES = (
    Cause(state.carried_state, kind="carried_state", rank=170, rollback=Rollback.NEVER),
    _bad_data(data.nonfinite_input, rank=160),
    _nondeterministic(computation.replays_differ, rank=150),
    _bad_data(data.no_labels, rank=140),
    _settings(earlier.bad_settings, rank=135),
    _stale(earlier.stale_gradients, rank=130),
    Cause(earlier.same_trouble, kind=None, rank=120, lies_in=WEIGHTS | NEITHER),
    _growth(growth.unbounded_loss, rank=110),
    _bad_data(
        data.outlier, rank=100, lies_in=BATCH | NEITHER, leaves_open=("precision", "unsafe_op"), shows_at_once=True
    ),
    _overwritten(state.weights_changed, kind="weights_changed", rank=90),
    _overwritten(state.state_does_not_fit, kind="optimizer_state", rank=80),
    _precision(computation.precision, rank=70),
    Cause(data_scale.unscaled_data, kind="data_scale", rank=65, rollback=Rollback.WITH_LOWER_LR),
    _unsafe_op(computation.unsafe_op, rank=60, lies_in=BATCH),
    _unsafe_op(computation.unsafe_op_on_weights, rank=60, lies_in=WEIGHTS, leaves_open=("learning_rate", "growth")),
    _nondeterministic(computation.losses_differ, rank=50, lies_in=BATCH),
    _high_lr(learning_rate.overshoot, rank=40),
    _high_lr(learning_rate.raised_learning_rate, rank=30),
    _high_lr(learning_rate.large_updates, rank=20),
    _growth(growth.steady_growth, rank=10),
    _bad_data(data.bad_batch, rank=10, lies_in=BATCH),
    Cause(state.bad_weights, kind="bad_weights", rank=5),
)

CHECKS = (
    Check(nonfinite.before_update, When.NOT_FINITE),
    Check(nonfinite.after_update, When.RESULT_NOT_FINITE),
    Check(spikes.gradient_spike, When.UPDATE),
    Check(partial(loss.jump, CAUSES), When.UPDATE),
    Check(fp16.scaler_is_stuck, When.UPDATE, needs=attrgetter("scaler"), title="loss scaler"),
    Check(optimizer_settings.negative_rate, When.SAMPLE, title=CAUSE_TITLES["optimizer_settings"]),
    Check(optimizer_settings.adam_betas, When.SAMPLE, title=CAUSE_TITLES["optimizer_settings"]),
    Check(schedulers.plateau, When.SCHEDULER, title=CAUSE_TITLES["optimizer_settings"]),
    Check(loading.weights_not_loaded, When.SAMPLE, title="checkpoint is loaded"),
    Check(loading.optimizer_not_resumed, When.SAMPLE, title="checkpoint is loaded"),
    Check(schedulers.schedule_not_resumed, When.SCHEDULER, title="checkpoint is loaded"),
    Check(unscaled.unscaled_data, When.SAMPLE, title=CAUSE_TITLES["data_scale"]),
    Check(worsening.worse_than_at_start, When.SAMPLE, title=CAUSE_TITLES["learning_rate"]),
    Check(
        silent.stale_gradients,
        When.SAMPLE,
        needs=lambda run: not run.runs_in_graph,
        title=CAUSE_TITLES["stale_gradients"],
    ),
    Check(silent.replicas_differ, When.SAMPLE, needs=lambda run: run.ranks.size > 1, title="ranks agree"),
    Check(silent.not_in_optimizer, When.SAMPLE, title="weights are updated"),
    Check(silent.standing_still, When.SAMPLE, title="weights are updated"),
    Check(silent.cut_graph, When.SAMPLE, title="gradients reach the weights"),
    Check(silent.vanishing_gradients, When.SAMPLE, title="gradients reach the weights"),
    Check(silent.missing_gradients, When.SAMPLE, title="gradients reach the weights"),
    Check(evaluations.left_in_eval_mode, When.SAMPLE, title="evaluation matches training"),
    Check(outputs.softmax_over_one_value, When.PASS, title="gradients reach the weights"),
    Check(losses.wrong_input, When.PASS, title="loss function"),
    Check(losses.broadcast, When.PASS, title="loss function"),
    Check(losses.summed_micro_batches, When.PASS, title="loss function"),
    Check(targets.out_of_range, When.PASS, title="targets in range"),
    Check(tokens.shifted_labels, When.PASS, title="token labels"),
    Check(tokens.padding_in_loss, When.PASS, title="token labels"),
    Check(tokens.end_is_never_a_target, When.PASS, title="token labels"),
    Check(tokens.untrained_tokens, When.PASS, title="gradients reach the weights"),
    Check(outputs.ignores_input, When.PASS, title="output depends on input"),
    Check(evaluations.in_training_mode, When.EVALUATION, title="evaluation matches training"),
    Check(evaluations.on_another_scale, When.EVALUATION, title="evaluation matches training"),
    Check(evaluations.worse_than_chance, When.EVALUATION, title="evaluation matches training"),
    Check(unused_gradients.no_update, When.NO_UPDATE, title="weights are updated"),
    Check(loss.failed_start, When.STEP_END),
    Check(loss.rise, When.STEP_END, title=DIVERGENCE),
    *CAUSES,
)
