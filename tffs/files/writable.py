"""Binary files open for writing. A clean `close` or a `sync` publishes, and nothing else does."""

import atexit
import io
import os
import sys
import warnings
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn
from weakref import ref

from tffs.core import paths
from tffs.core.backend import EditableWriter, WriteOptions, flat_bytes
from tffs.core.stat import Stat
from tffs.core.statuses import os_errors
from tffs.files.attributes import FsspecAttributes
from tffs.files.shared_writer import ClosedFileError, SharedAppender, SharedWriter
from tffs.runtime.signals import shielded
from tffs.runtime.workers import start_thread

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, WriteableBuffer

__all__ = ["ClosedFileError", "EditableFile", "WriteFile"]

# Not a WeakSet, which cannot be listed while another thread adds to it.
_open_appends: set[ref[SharedAppender]] = set()


class WriteFile(io.BufferedIOBase, FsspecAttributes):
    """The binary file that `tffs.open` gives in modes `w`, `x` and `a`.

    Threads and signal handlers may share it: each `write` lands once and whole. A forked child
    can neither write to it nor publish it. In a transaction, only `commit` publishes.

    Example:
        ```python
        with tffs.open("gs://bucket/data.bin", "wb") as file:
            file.write(b"head")
            file.sync()  # Readers now see b"head".
            file.write(b"tail")
        ```
    """

    def __init__(
        self,
        shared: SharedWriter,
        mode: str,
        options: WriteOptions,
        *,
        is_remote: bool,
        deferred: bool = False,
    ) -> None:
        self.name, self.mode, self.options = shared.writer.url, mode, options
        self.path = self.name.removeprefix(paths.GCS)
        # TextIOWrapper asks `tell` only of a seekable file, and places a byte order mark by it.
        self.claims_seekable = mode.startswith("a")
        self.autocommit, self._is_remote = not deferred, is_remote
        self._shared = shared
        if isinstance(shared, SharedAppender):
            _open_appends.add(ref(shared, _open_appends.discard))

    def write(self, data: "ReadableBuffer") -> int:
        """Take all of `data` as one record.

        Returns:
            Its size in bytes.

        Raises:
            ValueError: The file is closed.
            StatusError: Earlier bytes could not be stored, or this is a forked child.
        """
        flat = data if type(data) is bytes else flat_bytes(memoryview(data))
        self._shared.write(flat)
        return len(flat)

    def tell(self) -> int:
        """The position, counting this file's writes and no other writer's."""
        self._shared.require_open()
        return self._shared.position

    @property
    def size(self) -> int:
        """The bytes so far, published or not."""
        return self._shared.position

    @property
    def published(self) -> Stat | None:
        """What the last `sync` or `close` stored, where the backend tells."""
        return self._shared.writer.published

    def flush(self, force: bool = False) -> None:
        """Hand an append's bytes over. Wrappers call this unasked, so it publishes no `w` file.

        Args:
            force: On a file of gcsfs's stand-in, `sync`. Elsewhere it changes nothing.
        """
        if force and self._force_publishes:
            self.sync()
        else:
            self._shared.flush()

    def sync(self) -> None:
        """Publish what was written, and wait until it is durable.

        Raises:
            AbortedError: In modes `w` and `x`, someone replaced the file after an earlier `sync`.
        """
        if self.autocommit:
            self._shared.sync(self._amendment)
        else:
            self.flush()

    def _amendment(self) -> WriteOptions | None:
        if amended := self.amended_options():
            self.options = amended
        return amended

    def close(self) -> None:
        """Publish and close. If that fails, the old content remains.

        Raises:
            AlreadyExistsError: In mode `x`, someone else created the file first.
            FailedPreconditionError: The file is no longer at `if_generation_match`.
        """
        if not self.autocommit:
            self._shared.seal()
        if self.autocommit:  # Not `else`: another thread may have called `release` meanwhile.
            self.commit()

    def release(self) -> None:
        """Take the file out of its transaction, so that closing it publishes it."""
        self.autocommit = True
        if self.closed:
            self.commit()

    def commit(self) -> None:
        """Publish and close, even in a transaction."""
        if not (self._shared.settled and self.closed):
            self._shared.commit(self._amendment)

    def discard(self) -> None:
        """Close, dropping what was not yet published or handed over."""
        if not (self._shared.settled and self.closed):
            self._shared.discard()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # A log keeps what led up to a failure, but Ctrl-C must not wait for the network.
        is_log = isinstance(self._shared, SharedAppender)
        try:
            if kind is None or (is_log and issubclass(kind, Exception)):
                self.close()
            else:
                self._shared.leave()
        except BaseException:
            self._shared.leave()  # Ctrl-C may have come before either began.
            raise

    def __del__(self) -> None:
        shared: SharedWriter | None = getattr(self, "_shared", None)
        if not shared or shared.settled:
            return
        is_log = isinstance(shared, SharedAppender)
        if sys.is_finalizing():  # The network is out of reach, and appends were handed over.
            if not self._is_remote:
                shared.writer.discard()
        elif is_log or not self._is_remote:
            shared.leave()
        else:  # A discard waits for workers, and the collector may be running in one of them.
            start_thread(shared.discard)
        fate = "" if is_log else "; what was not synced is discarded"
        warnings.warn(f"{self.name} was never closed{fate}", ResourceWarning, stacklevel=2)

    @property
    def closed(self) -> bool:
        return self._shared.closed

    def writable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self.claims_seekable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        """Only a local file in a mode other than `a` can move."""
        position = self.tell()
        if self.mode.startswith("a") and offset == (0 if whence else position):
            return position
        raise io.UnsupportedOperation(f"{self.name}: this file can only be written in order")

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise ValueError(f"{self.name}: a file that is open for writing cannot be pickled")

    def __repr__(self) -> str:
        return f"<tffs file {self.name!r}, mode {self.mode!r}>"


class EditableFile(WriteFile):
    """A local `WriteFile`, in which one can seek and truncate, and with `+` also read.

    Example:
        ```python
        with tffs.open("data.bin", "w+b") as file:
            file.write(b"....body")
            file.seek(0)
            file.write(b"head")
            assert file.read() == b"body"
        ```
    """

    @property
    def _writer(self) -> EditableWriter:
        assert isinstance(self._shared.writer, EditableWriter)
        return self._shared.writer

    def _edit(self, method: str, *arguments: Any) -> Any:
        shared = self._shared
        shared.check()
        if method.startswith("read") and not self.readable():
            raise io.UnsupportedOperation(f"{self.name}: not open for reading")
        # With nothing left to write, the call is the built-in's own and needs no worker.
        if (draft := self._writer.whole_draft) and not shared.records.tell():
            action = partial(getattr(draft, method), *arguments)
            if method != "truncate" and (results := shared.records.run_locked(action, draft.tell)):
                result, shared.position = results
                return result
        return self._edit_on_worker(method, *arguments)

    @shielded
    def _edit_on_worker(self, method: str, *arguments: Any) -> Any:
        with self._shared.exclusive(), os_errors(self.name):
            draft = self._writer.editable()
            result = getattr(draft, method)(*arguments)
            self._shared.position = draft.tell()
            return result

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return int(self._edit("seek", offset, whence))

    def truncate(self, size: int | None = None) -> int:
        return int(self._edit("truncate", size))

    def read(self, size: int | None = -1) -> bytes:
        return bytes(self._edit("read", size))

    def read1(self, size: int = -1) -> bytes:
        return bytes(self._edit("read1", size))

    def readinto(self, buffer: "WriteableBuffer") -> int:
        return int(self._edit("readinto", buffer))

    def readline(self, size: int | None = -1) -> bytes:
        return bytes(self._edit("readline", size))

    @property
    def size(self) -> int:
        return self._writer.size() if self.closed else self._measure()

    @shielded
    def _measure(self) -> int:
        with self._shared.exclusive():
            return self._writer.size()

    def readable(self) -> bool:
        return "+" in self.mode

    def seekable(self) -> bool:
        return True


@atexit.register
def _hand_over_open_appends() -> None:
    # Finalizers run too late in the exit to use the network.
    for reference in _open_appends.copy():
        if (appender := reference()) and not appender.closed:
            with appender.logging_failure():
                appender.hand_over()
