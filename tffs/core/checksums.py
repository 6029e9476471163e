"""CRC32C, and joining the checksums of adjacent pieces."""

import binascii
from collections.abc import Iterable
from functools import lru_cache
from typing import TYPE_CHECKING

from fastcrc import crc32

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_POLYNOMIAL = 0x82F63B78  # Bit-reversed, as are all polynomials here.
_ONE = 1 << 31


def crc32c(data: "ReadableBuffer", initial: int = 0) -> int:
    return crc32.iscsi(data, initial)


def combine(first: int, second: int, second_size: int) -> int:
    """The checksum of two pieces laid end to end, from the checksum of each."""
    return _multiply(first, _shift(second_size)) ^ second


def checksum_of(pieces: "Iterable[ReadableBuffer]") -> int:
    checksum = 0
    for piece in pieces:
        checksum = crc32c(piece, checksum)
    return checksum


def joined(pieces: Iterable[tuple[int | None, int]]) -> int | None:
    """The checksum of the whole, from each piece's checksum and size. Unknown if any one is."""
    whole = 0
    for checksum, size in pieces:
        if checksum is None:
            return None
        whole = combine(whole, checksum, size)
    return whole


def encode(checksum: int) -> str:
    """As GCS spells it."""
    return binascii.b2a_base64(checksum.to_bytes(4, "big"), newline=False).decode()


def decode(text: str | None) -> int | None:
    return int.from_bytes(binascii.a2b_base64(text), "big") if text else None


class Spans:
    """The checksums of a file's spans, joined as they meet."""

    def __init__(self) -> None:
        self._by_start: dict[int, tuple[int, int]] = {}
        self._start_by_stop: dict[int, int] = {}

    def add(self, start: int, stop: int, checksum: int) -> tuple[int, int, int]:
        """Record a span, and return the run that it is now part of."""
        if start in self._by_start or stop in self._start_by_stop:
            return start, stop, checksum  # Read before; the first reading stays in its run.
        if (before := self._start_by_stop.pop(start, None)) is not None:
            checksum = combine(self._by_start.pop(before)[1], checksum, stop - start)
            start = before
        if after := self._by_start.pop(stop, None):
            del self._start_by_stop[after[0]]
            checksum, stop = combine(checksum, after[1], after[0] - stop), after[0]
        self._by_start[start], self._start_by_stop[stop] = (stop, checksum), start
        return start, stop, checksum


def _multiply(left: int, right: int) -> int:
    product = 0
    while left:
        if left & _ONE:
            product ^= right
        left = (left << 1) & 0xFFFFFFFF
        right = (right >> 1) ^ _POLYNOMIAL if right & 1 else right >> 1
    return product


@lru_cache(maxsize=1024)
def _shift(size: int) -> int:
    """x to the power of 8 * size: what appending `size` bytes multiplies a checksum by."""
    if size <= 1:
        return _ONE >> (8 * size)
    lowest = size & -size
    part = size // 2 if lowest == size else lowest
    return _multiply(_shift(part), _shift(size - part))
