"""Mistakes in the labels of a model of token sequences, found by holding them against the tokens that it looked up."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from surefoot._checks.check import did_not_apply, note, passed, warning
from surefoot._checks.wiring.operands import CLASS_LOSSES, is_readable
from surefoot._checks.wiring.sequences import Lookup
from surefoot._checks.wiring.training_pass import Seen, TrainingPass
from surefoot._records import RootCause, Verdict
from surefoot._step import Finding

_FEWEST_TOKENS = 12
# Padding is reported if it makes up this share of the targets that the loss counts.
_SHARE_OF_PADDING = 0.2
# Mean resizing puts a new row at the mean of the others, far closer than any trained row is.
_UNTRAINED_DISTANCE, _ROWS_COMPARED = 0.02, 2048
_NO_TOKENS = did_not_apply("The targets are not the model's own tokens.")


class Aligned(NamedTuple):
    """Samples by positions. The target at position t is the token at t + `shift`."""

    call: Seen
    lookup: Lookup
    ids: Tensor
    targets: Tensor
    counted: Tensor
    shift: int
    gradient: Tensor | None


def _labels(call: Seen) -> tuple[Tensor, Tensor] | None:
    """Return the flat targets as far as they were kept, and which of them count."""
    if (targets := call.target.values).is_floating_point() or not targets.numel():
        return None
    counted, weights = targets != call.options.get("ignore_index", -100), call.options.get("weight")
    if weights is not None:
        counted &= weights.cpu()[targets.clamp(0, len(weights) - 1)] != 0
    if call.gradient is not None and call.options.get("reduction") == "none":
        counted &= call.gradient.cpu() != 0
    return targets.flatten(), counted.flatten()


def _alignments(read: TrainingPass) -> Iterator[Aligned]:
    for call in read.calls(*CLASS_LOSSES):
        for lookup in read.sequences.lookups if (labels := _labels(call)) else ():
            if (
                labels
                and labels[0].numel() == math.prod(call.target.shape)
                and lookup.ids.values.shape == lookup.ids.shape
            ):
                yield from filter(None, (_align(call, lookup, *labels, time) for time in (1, 0)))


def _align(call: Seen, lookup: Lookup, targets: Tensor, counted: Tensor, time: int) -> Aligned | None:
    ids = lookup.ids.values.movedim(time, 1)
    length, rest = divmod(len(targets), len(ids))
    if rest or not 0 <= ids.shape[1] - length <= 4:
        return None
    targets, counted = (x.view(-1, length) if time else x.view(length, -1).T for x in (targets, counted))
    shifts = []
    for shift in range(min(5, ids.shape[1])):
        tokens = ids[:, shift : shift + length]
        compared = counted[:, : tokens.shape[1]]
        # A sample's last target may be a token that the input lacks.
        is_inner = compared.flip(1).cumsum(1).flip(1) > shift * (tokens.shape[1] == length or not counted.all())
        compared = compared & is_inner
        if compared.sum() >= _FEWEST_TOKENS and (tokens == targets[:, : tokens.shape[1]])[compared].all():
            shifts.append(shift)
    if len(shifts) != 1:  # repetitive data fits several
        return None
    gradient = None if lookup.gradient is None else lookup.gradient.cpu().movedim(time, 1)
    return Aligned(call, lookup, ids, targets, counted, shifts[0], gradient)


def shifted_labels(read: TrainingPass, *_: object) -> Finding | Verdict:
    if not (aligned := list(_alignments(read))):
        return _NO_TOKENS
    if any(each.shift == 1 for each in aligned):
        return passed("Each position is trained on the next token.")
    for each in aligned:
        mixing, count = each.lookup.mixing, int(each.counted.sum())
        if not (mixing and mixing.length == each.ids.shape[1] and mixing.is_causal):
            continue
        if each.shift == 0 and _sees_own_target(each):
            evidence = f"All {count:,} targets are the very token that their position was given. The model is causal, "
            evidence += "so it learns to copy its input, and the loss falls to almost 0."
            fix = "Shift the labels once: compare logits[:, :-1] with labels[:, 1:]."
        elif {other.shift for other in aligned} == {2} and _skips_a_token(each):
            evidence = f"All {count:,} targets are the token after the next one, and no loss is on the next token."
            fix = "Shift the labels only once. A Hugging Face model shifts them itself, so pass labels=input_ids."
        else:
            continue
        cause = RootCause(kind="wrong_targets", evidence=evidence, fix=fix)
        return warning(f"the labels are {'shifted twice' if each.shift else 'not shifted'}", cause, each.call.at)
    return note(f"Each target is the input {aligned[0].shift} positions on, as in a masked model or an autoencoder.")


def _sees_own_target(each: Aligned) -> bool:
    """A model that shifts or masks its embeddings makes no use of the token that is its last target."""
    if each.gradient is None:
        return each.targets.shape == each.ids.shape and not each.lookup.is_moved
    is_last = each.counted & (each.counted.flip(1).cumsum(1).flip(1) == 1)
    return bool((each.gradient[:, : is_last.shape[1]][is_last] > 0).all())


def _skips_a_token(each: Aligned) -> bool:
    """With fewer targets than tokens, the logits may have been cut at the start, which the gradient shows."""
    if (missing := each.ids.shape[1] - each.targets.shape[1]) == 0:
        return True
    return (
        missing == 1
        and each.gradient is not None
        and bool(each.counted[:, -1].any())
        and not each.gradient[:, -1].any()
    )


def padding_in_loss(read: TrainingPass, *_: object) -> Finding | Verdict:
    sequences, found = read.sequences, []
    mask = sequences.attention_mask
    for each in _alignments(read):
        padding = sequences.padding if each.lookup.padding is None else each.lookup.padding
        if each.shift == 1 and padding is not None:
            # The first one may end the text.
            is_padding = (each.targets == padding) & (each.ids[:, : each.targets.shape[1]] == padding)
            found.append((each.call, is_padding & each.counted, each.counted))
    for call in read.calls(*CLASS_LOSSES):
        if mask and len(mask.shape) == 2 and (labels := _labels(call)) and _is_on_input(read, call):
            is_hidden = (mask.values == 0)[:, : len(labels[1]) // len(mask.values)]
            if is_hidden.numel() == len(labels[1]) == math.prod(call.target.shape):
                is_padding = is_hidden.flatten() & labels[1]
                found += [(call, is_padding, labels[1])] * (len(labels[0][is_padding].unique()) <= 2)
    for call, is_padding, counted in found:
        if (share := is_padding.sum() / counted.sum()) >= _SHARE_OF_PADDING and is_padding.sum() >= _FEWEST_TOKENS:
            cause = RootCause(
                kind="wrong_targets",
                evidence=f"{int(is_padding.sum()):,} of the {int(counted.sum()):,} targets that {call.name} counts "
                f"({share:.0%}) are padding. They are easy to predict, so the loss looks lower than it is.",
                fix="Set the labels of the padding to -100, or pass its id as ignore_index.",
            )
            return warning("the loss counts the padding", cause, call.at)
    return passed("Little or no padding is in the loss.") if found else did_not_apply("No padding was declared.")


def _is_on_input(read: TrainingPass, call: Seen) -> bool:
    """Return whether the targets belong to the tokens that the attention mask does, and not to a decoder's."""
    lookups, mask = read.sequences.lookups, read.sequences.attention_mask
    tables = [id(lookup.table) for lookup in lookups if mask and lookup.ids.shape[0] == mask.shape[0]]
    is_encoder_only = len({id(lookup.mixing) for lookup in lookups}) == 1
    return bool(
        mask and tables and is_encoder_only and mask.shape[1] - math.prod(call.target.shape) / mask.shape[0] in (0, 1)
    )


def end_is_never_a_target(read: TrainingPass, *_: object) -> Finding | Verdict | None:
    ends, mask = torch.tensor(read.sequences.ends, dtype=torch.long, device="cpu"), read.sequences.attention_mask
    for each in _alignments(read) if len(ends) and mask else ():
        if each.shift != 1 or not mask or mask.values.shape != each.ids.shape:
            continue
        if torch.isin(each.targets[each.counted], ends).any():
            return passed("The end-of-sequence token is among the targets.")
        # At t, the text so far is trained on and the token at t + 1 ends it.
        is_real_end = (torch.isin(each.ids, ends) & (mask.values != 0))[:, 2:]
        is_lost = is_real_end & each.counted[:, : is_real_end.shape[1]]
        if is_lost.any(1).sum() >= max(len(is_lost) / 2, 1):
            cause = RootCause(
                kind="wrong_targets",
                evidence=f"{int(is_lost.any(1).sum())} of {len(is_lost)} samples end in the end-of-sequence token "
                f"({read.sequences.ends[0]}), and its label is ignored in all. The model will not learn to stop.",
                fix="Mask the labels by the attention mask and not by the pad token's id, or use a separate pad token.",
            )
            return warning("the end-of-sequence token is never a target", cause, each.call.at)
    return None


def untrained_tokens(read: TrainingPass, *_: object) -> Finding | None:
    for lookup in read.sequences.lookups:
        table, ids, mask = lookup.table, lookup.ids.values, read.sequences.attention_mask
        if (
            table.requires_grad
            or not is_readable(table)
            or not table.untyped_storage().nbytes()
            or not read.sequences.ends
        ):
            continue
        used = (ids[mask.values != 0] if mask and mask.values.shape == ids.shape else ids).unique()
        used = used[(used != (lookup.padding or -1)) & (used != read.sequences.padding) & (used >= len(table) * 0.9)]
        if not len(used):
            continue
        mean = table.mean(0).float()
        usual = (table[:: max(len(table) // _ROWS_COMPARED, 1)].float() - mean).norm(dim=1).median()
        distances = ((table[used.to(table.device)].float() - mean).norm(dim=1) / usual).cpu()
        if len(new := used[distances < _UNTRAINED_DISTANCE].tolist()) > 1:
            cause = RootCause(
                kind="no_gradient",
                evidence=f"The embeddings of {len(new)} tokens in this batch, such as {new[0]} and {new[1]}, still "
                "equal the mean of the table, as new rows do. It is frozen, so the model cannot tell them apart.",
                fix="Train those rows, as with trainable_token_indices or modules_to_save in a LoraConfig.",
            )
            return warning("new tokens get no gradient", cause, lookup.at)
    return None
