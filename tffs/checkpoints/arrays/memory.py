"""Memory for tensors: aligned, quick to touch, and given back tensor by tensor."""

import mmap
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from tffs.checkpoints.arrays.dtypes import Array

ALIGNMENT = 64  # JAX copies, and TensorFlow aborts, below this.
SHARED_BLOCK = 128 << 10
"""Tensors smaller than this share blocks of about this size, to save time and padding."""
_WORTH_A_MAP = 1 << 20  # malloc would keep such blocks after they are freed.


def allocate(sizes: Sequence[int]) -> list[Array]:
    """A flat, writable, uninitialised array of bytes for each size. May raise MemoryError."""
    block_sizes: list[int] = []
    places = []
    shared = -1
    for size in sizes:
        if size >= SHARED_BLOCK:
            places.append((len(block_sizes), 0, size))
            block_sizes.append(size)
            continue
        if shared < 0 or block_sizes[shared] >= SHARED_BLOCK:
            shared = len(block_sizes)
            block_sizes.append(0)
        start = block_sizes[shared]
        places.append((shared, start, start + size))
        block_sizes[shared] = _round_up(start + size, ALIGNMENT)
    if hasattr(mmap, "MADV_HUGEPAGE") and sum(block_sizes) >= _WORTH_A_MAP:
        blocks = _blocks_in_one_map(block_sizes)
    else:
        blocks = [_aligned(size) for size in block_sizes]
    return [blocks[block][start:stop] for block, start, stop in places]


def _aligned(size: int) -> Array:
    padded = np.empty(size + ALIGNMENT, np.uint8)
    start = -padded.__array_interface__["data"][0] % ALIGNMENT
    return padded[start : start + size]


def _blocks_in_one_map(sizes: list[int]) -> list[Array]:
    """Page faults cost more than the transfer, and only one long map can be all huge pages."""
    spans = [_round_up(size or 1, mmap.PAGESIZE) for size in sizes]
    try:
        arena = mmap.mmap(-1, sum(spans), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise MemoryError from error
    with suppress(OSError):  # The kernel may be built without huge pages.
        arena.madvise(mmap.MADV_HUGEPAGE)
    blocks, start = [], 0
    for span in spans:
        blocks.append(np.asarray(_Pages(arena, start, span)))
        start += span
    return blocks


class _Pages:
    """Part of a map, which goes back to the system when the last array over it is gone."""

    _RELEASE = mmap.MADV_DONTNEED  # Module globals may be gone when `__del__` runs.

    def __init__(self, arena: mmap.mmap, start: int, size: int) -> None:
        self._arena, self._start, self._size = arena, start, size
        self.__array_interface__ = np.frombuffer(arena, np.uint8, size, start).__array_interface__

    def __del__(self) -> None:
        try:  # noqa: SIM105
            self._arena.madvise(self._RELEASE, self._start, self._size)
        except OSError:  # Locked pages go when the whole map does.
            pass


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
