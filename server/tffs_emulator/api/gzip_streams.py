"""Gzip decompression in bounded memory, for stored objects and for request bodies."""

import asyncio
import zlib
from collections.abc import AsyncIterator, Iterable, Iterator

from tffs_emulator.errors import invalid

_STEP = 256 * 1024
_GZIP = 16 + zlib.MAX_WBITS


class _Inflater:
    def __init__(self) -> None:
        self._member = zlib.decompressobj(_GZIP)
        self._is_whole = True

    def feed(self, data: bytes) -> Iterator[bytes]:
        while data or not self._is_whole:
            try:
                output = self._member.decompress(data, _STEP)
            except zlib.error as error:
                raise invalid(f"The data is marked as gzip but is not: {error}") from error
            self._is_whole = self._member.eof
            data = self._member.unused_data if self._is_whole else self._member.unconsumed_tail
            if self._is_whole:
                # Composing gzip objects gives several members in a row.
                self._member = zlib.decompressobj(_GZIP)
            if output:
                yield output
            elif not data:
                return

    def finish(self) -> None:
        if not self._is_whole:
            raise invalid("The data is marked as gzip but is cut short.")


def inflate(chunks: Iterable[bytes]) -> Iterator[bytes]:
    inflater = _Inflater()
    for chunk in chunks:
        yield from inflater.feed(chunk)
    inflater.finish()


async def inflate_body(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    inflater = _Inflater()
    async for chunk in chunks:
        for output in inflater.feed(chunk):
            yield output
            await asyncio.sleep(0)  # One chunk can inflate a thousandfold; others get a turn.
    inflater.finish()
