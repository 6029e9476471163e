"""How much more than it stores a checkpoint may ask for."""

import math

from tffs.checkpoints.formats.index import Index, Record
from tffs.errors import ResourceExhaustedError

FREE_EXPANSION = 1 << 30
MAX_RATIO = 100
_STRING_BYTES = 48  # What Python takes for the shortest bytes object and a pointer to it.


def require_modest_expansion(url: str, wanted: int, stored: int) -> None:
    if wanted > FREE_EXPANSION + MAX_RATIO * stored:
        raise ResourceExhaustedError(
            url,
            f"its {stored:,} stored bytes would expand to {wanted:,}, past the limit of 1 GiB plus "
            f"{MAX_RATIO} times what is stored. If you trust it, save it again without compression "
            "or overlapping views",
        )


def require_proportionate(index: Index) -> None:
    """Compression, repeating views and entries that share their bytes all multiply a file."""
    # Tied weights share one list of pieces, and are loaded once.
    records = {id(record.pieces): record for record in index.records.values()}.values()
    wanted = sum(map(_memory_for, records))
    if wanted <= FREE_EXPANSION:
        return
    spans = [(id(p.source), p.offset, p.size) for record in records for p in record.pieces]
    stored, source, reached = 0, 0, 0
    for file, offset, size in sorted(spans):
        if file != source:
            source, reached = file, 0
        stored += max(offset + size - max(offset, reached), 0)
        reached = max(reached, offset + size)
    require_modest_expansion(index.url, wanted, stored)


def _memory_for(record: Record) -> int:
    if record.unreadable:
        return 0
    if record.dtype.held_as == "object":
        return record.nbytes + math.prod(record.shape) * _STRING_BYTES
    return math.prod(record.shape) * record.dtype.itemsize
