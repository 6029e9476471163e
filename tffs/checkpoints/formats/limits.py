"""How much more than it stores a checkpoint may ask for."""

import math
from collections.abc import Sequence

from tffs.checkpoints.formats.index import Piece, Record
from tffs.checkpoints.names import quoted
from tffs.errors import ResourceExhaustedError

FREE_EXPANSION = 1 << 30
MAX_RATIO = 100
_STRING_BYTES = 48  # What Python takes for the shortest bytes object and a pointer to it.


def require_proportionate(wanted: Sequence[tuple[Record, Piece]]) -> None:
    """Compression, overlapping views and entries that share their bytes all multiply a file."""
    wanted = list({piece: (record, piece) for record, piece in wanted}.values())
    expanded = sum(_expanded_size(record, piece) for record, piece in wanted)
    if expanded <= FREE_EXPANSION:
        return
    stored, source, reached = 0, 0, 0
    for file, offset, size in sorted((id(it.source), it.offset, it.size) for _, it in wanted):
        if file != source:
            source, reached = file, 0
        stored += max(offset + size - max(offset, reached), 0)
        reached = max(reached, offset + size)
    if expanded > MAX_RATIO * stored:
        record, piece = max(wanted, key=lambda pair: _expanded_size(*pair))
        raise ResourceExhaustedError(
            piece.source.url,
            f"{stored:,} stored bytes would expand to {expanded:,}, past the limit of 1 GiB or "
            f"{MAX_RATIO} times what is stored; the largest tensor is {quoted(record.name)}. "
            "If you trust the file, save it again without compression or overlapping views",
        )


def _expanded_size(record: Record, piece: Piece) -> int:
    if record.unreadable:
        return 0
    if record.dtype.held_as == "object":
        return piece.inflated_size + math.prod(piece.shape) * _STRING_BYTES
    return max(piece.inflated_size, math.prod(piece.shape) * record.dtype.itemsize)
