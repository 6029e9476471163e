"""A `bytes` object that is filled in place, so that a large read is not copied at its end."""

import functools
import sys
from typing import Any

_LARGEST_COPIED = 64 << 10


class BytesToFill:
    """Write into `view`, and then take `value()`.

    `BytesIO.getbuffer` offers the same, but some Pythons crash when they collect a `BytesIO`
    whose view is in a reference cycle, as it is in the traceback of a failed read.
    """

    __slots__ = ("_memory", "view")

    def __init__(self, size: int) -> None:
        self._memory: bytes | bytearray
        if size <= _LARGEST_COPIED:
            self._memory = bytearray(size)
            self.view = memoryview(self._memory)
        else:
            self._memory = bytes(size)
            self.view = _writable(self._memory)

    def value(self) -> bytes:
        return bytes(self._memory)


def _writable(fresh: bytes) -> memoryview:
    import ctypes  # Slow to import.

    address = ctypes.c_void_p.from_buffer(ctypes.c_char_p(fresh)).value
    memory = _any_length().from_address(address)
    memory.owner = fresh  # A view may outlive the BytesToFill.
    return memoryview(memory).cast("B")[: len(fresh)]


@functools.cache
def _any_length() -> Any:
    """One array type for every size, since making a type takes longer than a small read."""
    import ctypes

    return ctypes.c_ubyte * (sys.maxsize // 2)
