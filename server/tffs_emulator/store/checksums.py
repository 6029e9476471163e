"""CRC32C and MD5 in GCS's encoding."""

import base64
import functools
from collections.abc import Iterable

from tffs_emulator.errors import invalid, quoted

_CASTAGNOLI = 0x82F63B78
_ONE = 1 << 31  # the polynomial 1, in the CRC's reflected bit order
_DIGEST_SIZES = {"crc32c": 4, "md5": 16}

Claim = tuple[str, str]
"""A checksum that a client says its data has: "crc32c" or "md5", and the digest in base64."""


def encode_digest(digest: bytes) -> str:
    return base64.b64encode(digest).decode()


def encode_crc(crc: int) -> str:
    return encode_digest(crc.to_bytes(4))


def decode_crc(text: str) -> int:
    return int.from_bytes(base64.b64decode(text))


def claim(algorithm: str, value: object) -> Claim:
    try:
        digest = base64.b64decode(value, validate=True) if isinstance(value, str) else b""
    except ValueError:
        digest = b""
    if len(digest) != _DIGEST_SIZES[algorithm]:
        raise invalid(
            f"Provided {algorithm.upper()} {quoted(value)} is not a base64-encoded digest.",
            code="InvalidDigest",
        )
    return algorithm, encode_digest(digest)


def verify(claims: Iterable[Claim], crc: int, md5: str | None) -> None:
    for algorithm, claimed in claims:
        found = encode_crc(crc) if algorithm == "crc32c" else md5
        if claimed != found:
            label = algorithm.upper()
            raise invalid(
                f'Provided {label} "{claimed}" doesn\'t match calculated {label} "{found}".',
                code="BadDigest",
            )


def combine_crcs(first: int, second: int, second_size: int) -> int:
    """The CRC32C of two byte strings joined, from the CRC of each."""
    return _multiply(first, _shift(second_size)) ^ second if first else second


@functools.lru_cache(maxsize=1024)
def _shift(size: int) -> int:
    """x to the power of the bits in `size` bytes, modulo the CRC's polynomial."""
    if size <= 1:
        return _ONE >> (8 * size)
    half = _shift(size // 2)
    square = _multiply(half, half)
    return _multiply(square, _shift(1)) if size % 2 else square


def _multiply(left: int, right: int) -> int:
    product = 0
    while left:
        if left & _ONE:
            product ^= right
        left = (left << 1) & 0xFFFFFFFF
        right = (right >> 1) ^ (_CASTAGNOLI if right & 1 else 0)
    return product
