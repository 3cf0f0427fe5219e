"""Reads the scalars in TensorBoard event files."""

import struct
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from surefoot._errors import UsageError
from surefoot._extras import needs_extra
from surefoot._logs.columns import Columns, limit_rows
from surefoot._logs.names import Choice
from surefoot._logs.numpy_import import import_numpy

with needs_extra("tensorboard"):
    import_numpy()
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c
    from tensorboard.util.tensor_util import make_ndarray

    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]  # isort: skip

_HEADER = struct.Struct("<8sI")  # the record's length, and that length's checksum
_FOOTER_BYTES = 4


def read_event_files(paths: Sequence[Path], asked: Choice) -> Columns:
    """Read the files of one run, oldest first."""
    columns = Columns(asked, "record")
    records = (record for path in paths for record in _records(path, columns.notes))
    for place, record in enumerate(records, 1):
        try:
            event = Event.FromString(record)
            scalars = {value.tag: _scalar(value) for value in event.summary.value if columns[value.tag]}
        except (DecodeError, KeyError, TypeError, ValueError) as error:
            raise UsageError(f"record {place} is damaged: {error}") from error
        if scalars:
            columns.add_record(place, {"global_step": event.step} | scalars)
    limit_rows(max((len(column.cells) for column in columns.values() if column), default=0))
    return columns


def _records(path: Path, notes: list[str]) -> Iterator[bytes]:
    """Split a file into records. TensorBoard's reader sums every byte in Python, which is far slower."""
    data = path.read_bytes()
    checksum = cache(masked_crc32c)
    offset = 0
    while offset + _HEADER.size <= len(data):
        length, expected = _HEADER.unpack_from(data, offset)
        if checksum(length) != expected:
            raise UsageError(f"byte {offset:,} of {path.name} does not start a TensorBoard record.")
        start = offset + _HEADER.size
        end = start + int.from_bytes(length, "little")
        if end + _FOOTER_BYTES > len(data):
            break
        yield data[start:end]
        offset = end + _FOOTER_BYTES
    if offset < len(data):
        notes.append(f"The last record of {path.name} is cut short and was left out.")


def _scalar(value: Any) -> float | None:
    if value.HasField("simple_value"):
        return value.simple_value
    if value.HasField("tensor") and not value.tensor.tensor_shape.dim:
        return float(make_ndarray(value.tensor))
    return None
