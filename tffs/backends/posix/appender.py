"""Writing in place: appends, and devices and pipes, which have no old content to keep."""

import io
import os
from contextlib import suppress

from tffs.backends.posix import descriptors
from tffs.core.backend import WritableFile, inherited_writer
from tffs.core.statuses import os_errors
from tffs.runtime.fork import ForkAware

_BUFFER_SIZE = 1 << 16


class PosixAppendableFile(WritableFile, ForkAware):
    """Buffers whole writes, so that one is never split around another process's."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self.url = path
        self._pending = bytearray()
        self._inherited = False
        with os_errors(path):
            self._file = io.FileIO(path, "a")
            self._position = os.fstat(self._file.fileno()).st_size

    def write(self, data: bytes | memoryview, *, borrow: bool = False) -> None:
        if self._inherited:
            raise inherited_writer(self.url)
        if len(self._pending) + len(data) > _BUFFER_SIZE:
            self.flush()
        if len(data) > _BUFFER_SIZE:
            self._append(data)
        else:
            self._pending += data
        self._position += len(data)

    def tell(self) -> int:
        return self._position

    def flush(self) -> None:
        if self._pending:
            self._append(bytes(self._pending))
            self._pending.clear()

    def _append(self, data: bytes | memoryview) -> None:
        with os_errors(self.url):
            # A file that was deleted or rotated starts anew, as on GCS.
            if not descriptors.is_open_at(self._file.fileno(), self.url):
                old, self._file = self._file, io.FileIO(self.url, "a")
                old.close()
            with descriptors.whole_append(self._file.fileno()):
                descriptors.write_all(self._file.fileno(), data)

    def sync(self) -> None:
        if not self._inherited:
            self.flush()
            with os_errors(self.url):
                descriptors.make_durable(self._file.fileno())
                descriptors.make_entry_durable(self.url)

    def close(self) -> None:
        try:
            self.sync()
        finally:
            self.discard()

    def discard(self) -> None:
        self._pending.clear()
        with suppress(OSError):
            self._file.close()

    def _after_fork(self) -> None:
        self._inherited = True
        self.discard()
