"""A streaming reader of multipart bodies.

aiohttp's own insists on CRLF, and gcsfs sends bare line feeds.
"""

import re
from collections.abc import AsyncIterator

from multidict import CIMultiDict

from tffs_emulator.api.messages import Chunks, read_all
from tffs_emulator.errors import ApiError, invalid

_MAX_HEAD_BYTES = 16 * 1024
# The email package's parser raises TypeError on some malformed parameters.
_BOUNDARY = re.compile(r';\s*boundary=(?:"([^"]+)"|([^;\s"]+))', re.IGNORECASE)


def parse_headers(lines: list[bytes]) -> CIMultiDict[str]:
    headers: CIMultiDict[str] = CIMultiDict()
    for line in lines:
        try:
            name, colon, value = line.decode().partition(":")
        except UnicodeError as error:
            raise _malformed("a header is not valid UTF-8") from error
        if not colon:
            raise _malformed("a header has no colon")
        headers.add(name.strip(), value.strip())
    return headers


class MultipartReader:
    """Call `next_part`, then exhaust `data` or call `read`, and so on."""

    def __init__(self, content_type: str, body: AsyncIterator[bytes]) -> None:
        found = _BOUNDARY.search(content_type)
        if not found or not content_type.lower().startswith("multipart/"):
            raise _malformed("the Content-Type must be multipart, with a boundary")
        boundary = found[1] or found[2]
        if not re.fullmatch(r"[ -~]{1,200}", boundary):
            raise _malformed("the boundary is not valid")
        self._body = body
        self._buffer = b""
        self._marker = b"--" + boundary.encode()
        self._newline = b""

    async def next_part(self) -> CIMultiDict[str] | None:
        """The next part's headers, or None after the last part."""
        if not self._newline:
            await read_all(self._until(self._marker), _MAX_HEAD_BYTES)
        while len(self._buffer) < 2:
            self._buffer += await self._more()
        if self._buffer.startswith(b"--"):
            async for _ in self._body:
                pass
            return None
        rest_of_line = await self._line()
        # Guessing at each boundary would take a byte from data that ends in CR.
        self._newline = self._newline or (b"\r\n" if rest_of_line.endswith(b"\r") else b"\n")
        lines: list[bytes] = []
        while line := (await self._line()).removesuffix(b"\r"):
            lines.append(line)
            if len(lines) > 100:
                raise _malformed("a part has too many headers")
        return parse_headers(lines)

    def data(self) -> Chunks:
        return self._until(self._newline + self._marker)

    async def read(self, limit: int) -> bytes:
        return await read_all(self.data(), limit)

    async def _line(self) -> bytes:
        return await read_all(self._until(b"\n"), _MAX_HEAD_BYTES)

    async def _until(self, delimiter: bytes) -> Chunks:
        """What comes before `delimiter`, mostly as views of the chunks received."""
        while (found := self._buffer.find(delimiter)) < 0:
            # Keep back only a tail that could begin the delimiter, which is seldom any.
            tail = max(len(self._buffer) - len(delimiter) + 1, 0)
            keep = self._buffer.find(delimiter[:1], tail)
            keep = len(self._buffer) if keep < 0 else keep
            if keep:
                yield memoryview(self._buffer)[:keep]
            self._buffer = self._buffer[keep:] + await self._more()
        if found:
            yield memoryview(self._buffer)[:found]
        self._buffer = self._buffer[found + len(delimiter) :]

    async def _more(self) -> bytes:
        chunk = await anext(self._body, None)
        if chunk is None:
            raise _malformed("it ends before the closing boundary")
        return chunk


def _malformed(why: str) -> ApiError:
    return invalid(f"Malformed multipart body: {why}.")
