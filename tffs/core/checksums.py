"""CRC32C, and joining the checksums of adjacent pieces."""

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
