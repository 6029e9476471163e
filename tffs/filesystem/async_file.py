"""The file that `open_async` gives."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Self


class AsyncFile:
    """A binary file whose `read`, `write`, `flush` and `close` are awaited.

    The rest, such as `seek`, `tell` and `size`, is that of a plain file. Leaving `async with` by
    an exception, a cancellation too, publishes nothing of a new file.
    """

    def __init__(self, file: Any, in_thread: Callable[[Callable[[], Any]], Awaitable[Any]]) -> None:
        self._file, self._in_thread = file, in_thread

    async def read(self, length: int | None = -1) -> bytes:
        """Return the next `length` bytes, fewer at the end, or by default all that are left."""
        data: bytes = await self._in_thread(partial(self._file.read, length))
        return data

    async def write(self, data: bytes | bytearray | memoryview) -> int:
        """Take all of `data`, and return its length."""
        count: int = await self._in_thread(partial(self._file.write, data))
        return count

    async def flush(self) -> None:
        """Send what an appended file has buffered."""
        await self._in_thread(self._file.flush)

    async def close(self) -> None:
        """Close the file, which publishes what was written."""
        await self._in_thread(self._file.close)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *failure: object) -> None:
        await self._in_thread(partial(self._file.__exit__, *failure))
