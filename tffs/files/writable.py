"""Binary files open for writing. A clean `close` or a `sync` publishes, and nothing else does."""

import _thread
import atexit
import io
import logging
import os
import sys
import warnings
from contextlib import suppress
from typing import Any, NoReturn
from weakref import WeakSet

from tffs.backends.posix.writer import PosixWritableFile
from tffs.core import paths
from tffs.core.backend import WritableFile, flat_bytes
from tffs.core.statuses import os_errors
from tffs.errors import FailedPreconditionError
from tffs.files.attributes import FsspecAttributes

_open_appends: "WeakSet[WriteFile]" = WeakSet()


class ClosedFileError(FailedPreconditionError, ValueError):
    """FAILED_PRECONDITION, as in TensorFlow, and the ValueError that Python code expects."""


class WriteFile(io.BufferedIOBase, FsspecAttributes):
    """With `deferred`, as in a transaction, only `commit` publishes."""

    def __init__(self, writer: WritableFile, mode: str, *, deferred: bool = False) -> None:
        self._writer, self._deferred = writer, deferred
        self._closed = self._settled = False
        self._appends = mode.startswith("a") and not deferred
        self._pid = os.getpid()
        self.name, self.mode = writer.url, mode
        self.path = writer.url.removeprefix(paths.GCS)
        # TextIOWrapper asks `tell` only of a seekable file, and places a byte order mark by it.
        self.claims_seekable = mode.startswith("a")
        if self._appends:
            _open_appends.add(self)

    def write(self, data: Any) -> int:
        self._require_open()
        view = memoryview(data)
        self._writer.write(flat_bytes(view))
        return view.nbytes

    def tell(self) -> int:
        self._require_open()
        return self._writer.tell()

    @property
    def size(self) -> int:
        return self._writer.tell()

    def flush(self) -> None:
        """Hand an append's bytes over. Wrappers call this unasked, so it publishes no `w` file."""
        self._require_open()
        self._writer.flush()

    def sync(self) -> None:
        """Publish what was written, and wait until it is durable."""
        self.flush()
        if not self._deferred:
            self._writer.sync()

    def close(self) -> None:
        if not self._deferred:
            self.commit()
        self._closed = True

    def commit(self) -> None:
        """Publish and close, even in a transaction."""
        if not self._settled:
            self._closed = self._settled = True
            try:
                if self._pid == os.getpid():
                    self._writer.close()
            except BaseException:
                self._writer.discard()
                raise

    def discard(self) -> None:
        """Close, dropping what was not yet published or handed over."""
        if not self._settled:
            self._closed = self._settled = True
            self._writer.discard()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        elif not self._appends:
            self.discard()
        elif issubclass(kind, Exception):  # A log keeps what led up to the failure.
            self.close()
        else:
            self._hand_over()  # Ctrl-C must not wait for the network.
            self.discard()

    def _hand_over(self) -> None:
        if not self._settled:
            try:
                self._writer.flush()
            except OSError as error:
                logging.getLogger("tffs").error("append failed: %s", error)

    def __del__(self) -> None:
        if self._settled or self._pid != os.getpid():
            return
        if self._appends:
            self._hand_over()
        self._closed = self._settled = True
        if paths.is_local(self.name):
            self._writer.discard()
        elif not sys.is_finalizing():
            # A discard waits for workers, and the collector may be running in one of them.
            with suppress(RuntimeError):
                _thread.start_new_thread(self._writer.discard, ())
        fate = "" if self._appends else "; what was not synced is discarded"
        warnings.warn(f"{self.name} was never closed{fate}", ResourceWarning, stacklevel=2)

    @property
    def closed(self) -> bool:
        return self._closed

    def _require_open(self) -> None:
        if self._closed:
            raise ClosedFileError(self.name, "I/O operation on closed file")

    def writable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self.claims_seekable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if self.mode.startswith("a") and offset == (0 if whence else self.tell()):
            return self.tell()
        raise io.UnsupportedOperation(f"{self.name}: this file can only be written in order")

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError(f"{self.name}: a file that is open for writing cannot be pickled")

    def __repr__(self) -> str:
        return f"<tffs file {self.name!r}, mode {self.mode!r}>"


class EditableFile(WriteFile):
    """A local draft, in which one can seek, and with `+` also read."""

    _writer: PosixWritableFile

    def _edit(self, method: str, *arguments: Any) -> Any:
        self._require_open()
        if method.startswith("read") and not self.readable():
            raise io.UnsupportedOperation(f"{self.name}: not open for reading")
        with os_errors(self.name):
            return getattr(self._writer.editable(), method)(*arguments)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return int(self._edit("seek", offset, whence))

    def truncate(self, size: int | None = None) -> int:
        return int(self._edit("truncate", size))

    def read(self, size: int | None = -1) -> bytes:
        return bytes(self._edit("read", size))

    def read1(self, size: int = -1) -> bytes:
        return bytes(self._edit("read1", size))

    def readinto(self, buffer: Any) -> int:
        return int(self._edit("readinto", buffer))

    def readline(self, size: int | None = -1) -> bytes:
        return bytes(self._edit("readline", size))

    @property
    def size(self) -> int:
        return self._writer.size()

    def readable(self) -> bool:
        return "+" in self.mode

    def seekable(self) -> bool:
        return True


@atexit.register
def _hand_over_open_appends() -> None:
    # Finalizers run too late in the exit to use the network.
    for file in list(_open_appends):
        file._hand_over()
