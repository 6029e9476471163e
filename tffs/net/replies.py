"""HTTP/1.1 replies. `http.client` reads only by blocking, and takes longer over the headers of a
small reply than all the rest of its request takes."""

import re
from collections.abc import Callable
from typing import Any, Self

from tffs.net.connection import Connection
from tffs.options import KIB, MIB

_STATUS_LINE = re.compile(r"HTTP/1\.([01]) ([0-9]{3})(?: |$)")
_CHUNK_LINE = re.compile(rb"([0-9A-Fa-f]{1,15})[ \t]*(?:;.*)?")
_LARGEST_DOCUMENT = 64 * MIB


class Headers(dict[str, str]):
    """By lower-case name. Repeated ones are joined with commas."""

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(name.lower(), default)


class Reply:
    """A response whose body is still to be read. Leaving its `with` block frees the connection."""

    def __init__(self, connection: Connection, head: bytes) -> None:
        status_line, *lines = head.decode("latin-1").split("\r\n")
        if not (found := _STATUS_LINE.match(status_line)):
            # Not quoted, since the peer may have echoed our request and its token.
            raise ConnectionError("the reply is not HTTP")
        self.connection, self.status = connection, int(found[2])
        self.headers = headers = Headers()
        for line in lines:
            name, _, value = line.partition(":")
            name, value = name.lower(), value.strip()
            headers[name] = f"{headers[name]},{value}" if name in headers else value
        self._is_chunked = "chunked" in headers.get("transfer-encoding", "").lower()
        self.length = 0 if self.status in (204, 304) else self._stated_length()
        self.received = self._left_in_chunk = 0
        self.is_complete = self.length == 0
        persistence = headers.get("connection", "").lower()
        self.keeps_alive = "close" not in persistence and (found[1] == "1" or bool(persistence))
        self.translate: Callable[[OSError], Exception] = lambda error: error
        self.on_close: Callable[[Reply], None] | None = None

    def _stated_length(self) -> int | None:
        if self._is_chunked or "content-length" not in self.headers:
            return None
        stated = {text.strip() for text in self.headers["content-length"].split(",")}
        if len(stated) > 1 or not re.fullmatch("[0-9]{1,18}", length := stated.pop()):
            raise ConnectionError("the reply's length is not a number")
        return int(length)

    async def read_some(self, buffer: memoryview) -> int:
        """Receive at least one byte of the body, or return 0 at its end."""
        if self.is_complete:
            return 0
        try:
            if self.length is not None:
                count = await self._read_within(buffer, self.length - self.received)
                self.is_complete = self.received + count == self.length
            elif self._is_chunked:
                count = await self._read_chunk(buffer)
            else:
                count = await self.connection.receive_into(buffer)
        except OSError as error:
            raise self.translate(error) from error.__cause__
        self.received += count
        return count

    async def _read_within(self, buffer: memoryview, left: int) -> int:
        if count := await self.connection.receive_into(buffer[:left], left):
            return count
        raise ConnectionError(f"the reply was cut {left} bytes short")

    async def _read_chunk(self, buffer: memoryview) -> int:
        if not self._left_in_chunk:
            if self.received:
                await self.connection.receive_until(b"\r\n")
            if not (found := _CHUNK_LINE.fullmatch(await self.connection.receive_until(b"\r\n"))):
                raise ConnectionError("the reply's chunks are malformed")
            self._left_in_chunk = int(found[1], 16)
        if not self._left_in_chunk:
            while await self.connection.receive_until(b"\r\n"):  # Trailers.
                pass
            self.is_complete = True
            return 0
        count = await self._read_within(buffer, self._left_in_chunk)
        self._left_in_chunk -= count
        return count

    async def read(self) -> bytearray:
        """The whole body, which is a document and so small."""
        body, scratch = bytearray(), memoryview(bytearray(min(self.length or 64 * KIB, MIB)))
        while count := await self.read_some(scratch):
            body += scratch[:count]
            if len(body) > _LARGEST_DOCUMENT:
                raise self.translate(ConnectionError("the reply is absurdly large"))
        return body

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        on_close, self.on_close = self.on_close, None
        if on_close:
            on_close(self)


async def receive_reply(connection: Connection) -> Reply:
    """The next reply that is not merely informational."""
    while (reply := Reply(connection, await connection.receive_until(b"\r\n\r\n"))).status < 200:
        pass
    return reply
