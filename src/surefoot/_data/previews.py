"""Describes a dataset row in one line: its id, its file name or text columns, or its decoded tokens."""

import os
from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any

import torch

from surefoot._data.columns import id_among
from surefoot._failures import ignoring_failures

_MAX_FIELDS, _MAX_CHARACTERS, _MAX_TOKENS = 3, 80, 64
#: How many of the rows or documents in one packed sample are shown.
MAX_PACKED = 32


def describe(fields: Mapping[str, Any], tokenizer: Any) -> str | None:
    """Return the id and the strings among a row's fields, and its decoded tokens if it has no text."""
    shown: dict[str, Any] = dict(filter(None, [id_among(fields)]))
    texts = {
        name: _shorten(str(os.fspath(value)))
        for name, value in fields.items()
        if isinstance(value, (str, os.PathLike)) and name not in shown
    }
    if tokenizer is not None and "input_ids" in fields and not any(" " in text for text in texts.values()):
        with ignoring_failures():
            shown["tokens"] = _decoded(fields, tokenizer)
    pairs = list((shown | texts).items())[:_MAX_FIELDS]
    return ", ".join(repr(value) if name.isdigit() else f"{name[:40]}={value!r}" for name, value in pairs) or None


def joined(texts: list[str], count: int) -> str:
    """Return the first texts of `count` that were packed together."""
    return " | ".join(texts + [f"and {count - len(texts):,} more"] * (count > len(texts)))


def _decoded(fields: Mapping[str, Any], tokenizer: Any) -> str:
    """Return the start of each document, since any of those in a packed row may be the bad one."""
    tokens, padding = torch.as_tensor(fields["input_ids"]).tolist(), getattr(tokenizer, "pad_token_id", None)
    bounds = [0, *_document_starts(fields, tokens, getattr(tokenizer, "eos_token_id", None)), len(tokens)]
    documents = ([token for token in tokens[a:b] if token >= 0 and token != padding] for a, b in pairwise(bounds))
    kept = list(filter(None, documents))
    return joined([_shorten(tokenizer.decode(each[:_MAX_TOKENS])) for each in kept[:MAX_PACKED]], len(kept))


def _document_starts(fields: Mapping[str, Any], tokens: list[int], end_token: int | None) -> list[int]:
    starts = (torch.as_tensor(fields.get("position_ids", ())) == 0).nonzero()[:, -1].tolist()
    if len(starts) > 1:
        return starts
    if sum(lengths := torch.as_tensor(fields.get("seq_lengths", ())).tolist()) == len(tokens):
        return list(accumulate(lengths))
    return [place + 1 for place, token in enumerate(tokens) if token == end_token]


def _shorten(text: str) -> str:
    """Keep the start of a text, and the end of a path."""
    if len(text) <= _MAX_CHARACTERS:
        return text
    return f"{text[:_MAX_CHARACTERS]}..." if " " in text else f"...{text[-_MAX_CHARACTERS:]}"
