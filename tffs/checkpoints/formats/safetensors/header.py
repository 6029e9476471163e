"""safetensors: a length, a JSON header, and the data."""

import gc
import json
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

from tffs.checkpoints.arrays.dtypes import BY_NAME, BY_SAFETENSORS, FLOAT4, Array, DType, Shape
from tffs.checkpoints.formats.index import (
    MAX_INDEX_BYTES,
    Checksum,
    Index,
    Malformed,
    Piece,
    Record,
    count_elements,
    damaged,
)
from tffs.checkpoints.formats.json_text import parse_json
from tffs.checkpoints.formats.sources import Source, Sources
from tffs.checkpoints.names import quoted
from tffs.core.checksums import crc32c
from tffs.errors import UnimplementedError
from tffs.options import MIB

METADATA_KEY = "__metadata__"
PRIVATE_PREFIX = "tffs."
_CHECKSUMS_KEY = "tffs.crc32c"
"""Its value is the version, a colon, and eight hex digits for each tensor in the header's order."""
_CHECKSUMS_VERSION = "1"
_OUR_ENDING = b"\n"
"""Scripts copy metadata to files with other values, where our checksums would be false alarms.
Every writer makes its own padding, so this last byte shows that the header is still ours."""

_PACKED = {
    "F4": (FLOAT4, 4),
    "F6_E2M3": (BY_NAME["float6_e2m3fn"], 6),
    "F6_E3M2": (BY_NAME["float6_e3m2fn"], 6),
}


def read(sources: Sources, source: Source) -> Index:
    text = read_header(source)[8:]
    with _collector_paused() if len(text) > MIB else nullcontext():
        return _parse(source, text)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Looking for cycles among so many new objects would take longer than making them."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _parse(source: Source, text: bytes) -> Index:
    header = parse_json(text)
    metadata = header.pop(METADATA_KEY, None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise Malformed(f"its {METADATA_KEY} does not map text to text")
    records = {}
    for name, fields in header.items():
        try:
            records[name] = _record(source, 8 + len(text), name, fields)
        except Malformed as error:
            raise damaged(source.url, name, str(error)) from None
    _check_layout(source, 8 + len(text), records)
    private = {key: metadata.pop(key) for key in list(metadata) if key.startswith(PRIVATE_PREFIX)}
    if _CHECKSUMS_KEY in private:
        version, _, digits = private[_CHECKSUMS_KEY].partition(":")
        if version != _CHECKSUMS_VERSION:
            raise UnimplementedError(
                source.url, f"its checksums have version {quoted(version)}; upgrade tffs to read it"
            )
        if text.endswith(_OUR_ENDING):
            _attach_checksums(records, digits)
    return Index("safetensors", source.url, records, metadata, private=private)


def read_header(source: Source) -> bytes:
    """Everything before the data."""
    file = source.file
    length = int.from_bytes(file.head(8), "little")
    if length > MAX_INDEX_BYTES:
        raise Malformed(f"its header claims {length:,} bytes, past the limit of 100 MB")
    if 8 + length > file.size:
        raise _cut_short(file.size, 8 + length)
    return file.head(8 + length)


def _cut_short(size: int, expected: int) -> Malformed:
    return Malformed(
        f"the file has {size:,} bytes but its header describes {expected:,}, so it is truncated: "
        "the copy was probably cut short. Copy it again"
    )


def _record(source: Source, data_start: int, name: str, fields: Any) -> Record:
    try:
        code, shape, (begin, end) = fields["dtype"], fields["shape"], fields["data_offsets"]
        dtype = BY_SAFETENSORS.get(code)
    except (KeyError, TypeError, ValueError):
        raise Malformed("its entry needs a dtype, a shape and two data_offsets") from None
    if dtype:
        bits = 8 * dtype.itemsize
    elif code in _PACKED:
        dtype, bits = _PACKED[code]
    else:
        raise Malformed(f"its dtype {quoted(code)} is unknown")
    if type(begin) is not int or type(end) is not int or not 0 <= begin <= end < 1 << 64:
        raise Malformed("its data_offsets are not two whole numbers in order")
    if count_elements(shape) * bits != 8 * (end - begin):
        raise Malformed(
            f"the header gives it {end - begin:,} bytes, "
            f"which is not the size of {code} in the shape {quoted(shape)}"
        )
    shape = tuple(shape)
    piece = Piece(source, data_start + begin, end - begin, shape)
    if bits == 4:
        piece.decode = _unpack_nibbles
    return Record(name, dtype, shape, [piece], "packed float6 is not supported" * (bits == 6))


def _unpack_nibbles(data: memoryview) -> Array:
    packed = np.frombuffer(data, np.uint8)
    return np.stack([packed & 15, packed >> 4], axis=1).reshape(-1)


def _check_layout(source: Source, reached: int, records: dict[str, Record]) -> None:
    spans = [
        (record.pieces[0].offset, record.pieces[0].size, name) for name, record in records.items()
    ]
    for offset, size, name in sorted(spans):
        if offset != reached:
            fault = "overlaps" if offset < reached else "leaves a gap after"
            raise damaged(source.url, name, f"its data {fault} the tensor before it")
        reached += size
    size = source.file.size
    if reached > size:
        name = next(name for offset, length, name in sorted(spans) if offset + length > size)
        raise damaged(source.url, name, str(_cut_short(size, reached)))
    if reached < size:
        raise Malformed(f"the file has {size - reached:,} bytes more than its header describes")


def _attach_checksums(records: dict[str, Record], digits: str) -> None:
    try:
        values = struct.unpack(f">{len(records)}I", bytes.fromhex(digits))
    except (ValueError, struct.error):
        raise Malformed("the checksums in its header are damaged") from None
    for record, value in zip(records.values(), values, strict=True):
        record.pieces[0].checksum = Checksum(crc32c, value)


def build_header(
    tensors: Mapping[str, tuple[DType, Shape, int, int]],
    checksums: Sequence[int],
    metadata: Mapping[str, str],
) -> bytes:
    """`tensors` gives each one's type, shape and data offsets; `checksums` is in the same order."""
    digits = "".join(f"{value:08x}" for value in checksums)
    header: dict[str, Any] = {
        METADATA_KEY: {**metadata, _CHECKSUMS_KEY: f"{_CHECKSUMS_VERSION}:{digits}"}
    }
    for name, (dtype, shape, begin, end) in tensors.items():
        header[name] = {"dtype": dtype.safetensors, "shape": shape, "data_offsets": [begin, end]}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-(8 + len(text) + len(_OUR_ENDING)) % 64) + _OUR_ENDING
    return len(text).to_bytes(8, "little") + text
