"""New content for a local file: written to a draft, and published by a rename."""

import io
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tffs.backends.posix import descriptors
from tffs.backends.posix.stats import describe
from tffs.core import paths
from tffs.core.backend import ABSENT, WritableFile, inherited_writer, version_mismatch
from tffs.core.statuses import os_errors
from tffs.errors import AbortedError, FailedPreconditionError, PermissionDeniedError, StatusError
from tffs.runtime.fork import ForkAware


class PosixWritableFile(WritableFile, ForkAware):
    """Seekable and readable too.

    After a `sync`, the next draft starts with a hole where the published bytes are, and publishing
    it appends. Only going back into that hole costs a copy, so frequent syncs stay linear.
    """

    def __init__(self, path: str, if_version: str | None = None, mode: int = 0o666) -> None:
        super().__init__()
        self.url, self._if_version, self._mode = path, if_version, mode
        self._target = os.path.realpath(path)  # A link stays a link, to the new content.
        self._published: io.FileIO | None = None
        self._draft: io.BufferedRandom | None = None
        self._draft_path = ""
        self._hole = self._resume_at = 0
        self._failure: StatusError | None = None
        with os_errors(path):
            if if_version == ABSENT and os.path.lexists(path):
                raise version_mismatch(path, ABSENT)
            # A rename would get around a read-only mode.
            if os.path.exists(path) and not os.access(path, os.W_OK):
                raise PermissionDeniedError(path)
        with self._drafting():
            pass

    @contextmanager
    def _drafting(self) -> Iterator[io.BufferedRandom]:
        """The draft. A failure is final, since the draft may then lack bytes."""
        if self._failure:
            raise self._failure
        try:
            with os_errors(self.url):
                yield self._draft or self._start_draft()
        except StatusError as error:
            self._failure = error
            self.discard()
            raise

    def _start_draft(self) -> io.BufferedRandom:
        path = paths.temporary_beside(self._target)
        old = os.stat(self._target) if os.path.exists(self._target) else None
        flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
        descriptor = os.open(path, flags, 0o600 if old else self._mode)
        self._draft_path, self._draft = (
            path,
            io.BufferedRandom(io.FileIO(descriptor, "r+"), 1 << 16),
        )
        if old:
            with suppress(OSError):  # Only root may give a file away.
                os.fchown(descriptor, old.st_uid, old.st_gid)
            with suppress(OSError):  # Not every filesystem has modes.
                os.fchmod(descriptor, stat.S_IMODE(old.st_mode))
        if self._published:
            self._draft.truncate(self._hole)
            self._draft.seek(self._resume_at)
            if self._resume_at < self._hole:
                self._fill_hole(self._draft)
        return self._draft

    def _fill_hole(self, draft: io.BufferedRandom) -> None:
        if self._hole and self._published:
            position = draft.tell()
            draft.flush()
            with _at_offset(draft.fileno(), 0):
                source = self._published.fileno()
                descriptors.copy_range(self.url, source, draft.fileno(), 0, self._hole)
            draft.seek(position)
            self._hole = 0

    def write(self, data: bytes | memoryview, *, borrow: bool = False) -> None:
        with self._drafting() as draft:
            draft.write(data)

    def copy_from(self, path: str, descriptor: int, size: int) -> None:
        """Write the first `size` bytes of an open file, without passing them through Python."""
        with self._drafting() as draft:
            start = draft.tell()
            draft.flush()
            with _at_offset(draft.fileno(), start):
                descriptors.copy_range(path, descriptor, draft.fileno(), 0, size)
            draft.seek(start + size)

    def tell(self) -> int:
        return self._draft.tell() if self._draft else self._resume_at

    def size(self) -> int:
        if not self._draft:
            return self._hole
        with self._drafting() as draft:
            draft.flush()
            return os.fstat(draft.fileno()).st_size

    def editable(self) -> io.BufferedRandom:
        """The whole content so far, to read, seek in or truncate."""
        with self._drafting() as draft:
            self._fill_hole(draft)
            return draft

    def flush(self) -> None:
        if self._draft:
            with self._drafting() as draft:
                draft.flush()

    def sync(self) -> None:
        if self._published and not self._draft:
            return
        with self._drafting() as draft:
            draft.flush()
            self._resume_at, size = draft.tell(), os.fstat(draft.fileno()).st_size
            if self._published and not descriptors.is_open_at(
                self._published.fileno(), self._target
            ):
                raise AbortedError(self.url, "it was replaced or deleted after sync()")
            if self._hole and self._published:
                self._append(draft, self._published.fileno(), size)
                self._drop_draft()
            else:
                self._rename(draft)
            self._hole = size

    def _append(self, draft: io.BufferedRandom, published: int, size: int) -> None:
        with descriptors.whole_append(published):
            os.lseek(published, 0, os.SEEK_END)
            descriptors.copy_range(self.url, draft.fileno(), published, self._hole, size)
        descriptors.make_durable(published)

    def _rename(self, draft: io.BufferedRandom) -> None:
        descriptors.make_durable(draft.fileno())
        if self._published:
            os.replace(self._draft_path, self._target)
            self._published.close()
        elif self._if_version == ABSENT:
            descriptors.rename_exclusively(self._draft_path, self._target)
        else:
            self._check_version()
            os.replace(self._draft_path, self._target)
        self._draft, self._published = None, draft.detach()  # type: ignore[assignment]
        descriptors.make_entry_durable(self._target)

    def _check_version(self) -> None:
        if self._if_version is not None and not (
            os.path.exists(self._target)
            and describe(self.url, os.stat(self._target)).version == self._if_version
        ):
            raise version_mismatch(self.url, self._if_version)

    def close(self) -> None:
        try:
            self.sync()
        finally:
            self.discard()

    def discard(self) -> None:
        self._drop_draft()
        self._release(FailedPreconditionError(self.url, "the file is closed"))

    def _drop_draft(self) -> None:
        if draft := self._draft:
            self._draft = None
            with suppress(OSError):
                draft.raw.close()  # Closing the buffer would write it out.
            with suppress(OSError):
                os.unlink(self._draft_path)

    def _release(self, failure: StatusError) -> None:
        self._failure = self._failure or failure
        if published := self._published:
            self._published = None
            published.close()

    def _after_fork(self) -> None:
        if draft := self._draft:
            self._draft = None
            draft.raw.close()
        self._release(inherited_writer(self.url))


@contextmanager
def _at_offset(descriptor: int, offset: int) -> Iterator[None]:
    """Move a descriptor and put it back, since the buffer over it remembers where it was."""
    before = os.lseek(descriptor, 0, os.SEEK_CUR)
    os.lseek(descriptor, offset, os.SEEK_SET)
    yield
    os.lseek(descriptor, before, os.SEEK_SET)
