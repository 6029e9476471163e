"""Random access to a local file."""

import itertools
import mmap
import os
import time
from collections.abc import Iterator

from tffs.backends.posix.stats import describe
from tffs.core.ranges import Request
from tffs.core.statuses import os_errors
from tffs.errors import InvalidArgumentError
from tffs.options import MIB
from tffs.runtime.random_access import RandomAccessFile, past_end
from tffs.runtime.workers import Pool, check_cancelled

_MOST_BUFFERS_PER_CALL = 1024  # IOV_MAX
# Also keeps each call far below 2 GiB, where macOS fails and Linux comes up short.
_REQUEST_SIZE = 16 * MIB

# Enough for a fast disk's queue, or for copying from the page cache on several cores.
_pool = Pool(min(2 * (os.cpu_count() or 1), 16))


class PosixRandomAccessFile(RandomAccessFile):
    """The open descriptor pins the version: replacing the file does not disturb a reader."""

    def __init__(self, path: str) -> None:
        with os_errors(path):
            # O_NONBLOCK: opening a pipe that has no writer must not hang.
            self._file = open(  # noqa: SIM115
                path, "rb", 0, opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)
            )
            super().__init__(describe(path, os.fstat(self._file.fileno())))

    def fetch(self, request: Request) -> None:
        buffers = [buffer for _, buffer in request.targets]
        offset, index = request.start, 0
        with os_errors(self.url):
            while index < len(buffers):
                check_cancelled()
                count = self._pread(buffers[index : index + _MOST_BUFFERS_PER_CALL], offset)
                if not count:
                    raise past_end(self, request.start, request.size, offset - request.start)
                offset += count
                while index < len(buffers) and count >= len(buffers[index]):
                    count -= len(buffers[index])
                    index += 1
                if count:
                    buffers[index] = buffers[index][count:]

    def _pread(self, buffers: list[memoryview], offset: int) -> int:
        while True:  # Python itself repeats the call after EINTR.
            try:
                return os.preadv(self._file.fileno(), buffers, offset)
            except BlockingIOError:
                check_cancelled()
                time.sleep(0.001)

    def pool_for(self, request: Request) -> Pool:
        return _pool

    def request_sizes(self, total: int) -> Iterator[int]:
        return itertools.repeat(_REQUEST_SIZE)

    def memory_map(self, *, private: bool = False) -> memoryview:
        """With `private` the map is writable, and changes stay in this process."""
        if not self.size:
            raise InvalidArgumentError(self.url, "an empty file cannot be mapped")
        access = mmap.ACCESS_COPY if private else mmap.ACCESS_READ
        with os_errors(self.url):
            return memoryview(mmap.mmap(self._file.fileno(), 0, access=access))

    def fileno(self) -> int:
        return self._file.fileno()

    def close(self) -> None:
        self._file.close()
