"""What a storage backend promises. URLs are in the form that `paths.resolve` gives."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol, Self

from tffs.core.stat import Stat
from tffs.errors import AlreadyExistsError, FailedPreconditionError, NotDirectoryError, StatusError

if TYPE_CHECKING:
    from tffs.runtime.random_access import RandomAccessFile

ABSENT = "0"
"""The version of a file that does not exist."""


@dataclass(frozen=True, slots=True)
class WriteOptions:
    if_version: str | None = None
    """Publish only over this version: AlreadyExistsError for ABSENT, else FAILED_PRECONDITION."""
    content_type: str | None = None
    metadata: Mapping[str, str] = field(default_factory=dict)
    fields: Mapping[str, str] = field(default_factory=dict)
    """Further fields of a GCS object resource, such as `cacheControl`."""


def version_mismatch(url: str, expected: str) -> StatusError:
    if expected == ABSENT:
        return AlreadyExistsError(url)
    return FailedPreconditionError(url, f"it is no longer at generation {expected}")


def inherited_writer(url: str) -> StatusError:
    return FailedPreconditionError(url, "it was opened for writing before a fork; open it again")


def flat_bytes(view: memoryview) -> bytes | memoryview:
    """Any buffer as a writer takes it, copied only if it is not contiguous."""
    return view.cast("B") if view.c_contiguous and view.nbytes else view.tobytes()


class WritableFile(ABC):
    """Serves one thread at a time. In a forked child it refuses writes and publishes nothing."""

    url: str

    @abstractmethod
    def write(self, data: bytes | memoryview, *, borrow: bool = False) -> None:
        """Take all of `data`, which is flat bytes.

        With `borrow`, the caller leaves it unchanged until `close` or `discard`, to save a copy.
        """

    @abstractmethod
    def tell(self) -> int: ...

    def flush(self) -> None:  # noqa: B027
        """Hand an append's bytes over, without waiting. It publishes no other kind of file."""

    @abstractmethod
    def sync(self) -> None:
        """Publish what was written, and wait until it is durable."""

    @abstractmethod
    def close(self) -> None:
        """Publish and release. After a failure the old content remains."""

    @abstractmethod
    def discard(self) -> None:
        """Release, dropping what was not yet published or handed over. Never raises."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self.discard()


class Backend(Protocol):
    """Bytes under URLs. Thread-safe. A missing path is NotFoundError; no other failure is."""

    def stat(self, url: str) -> Stat:
        """Describe a file or folder, following links. If a name is both, the file."""

    def list(
        self, url: str, *, recursive: bool = False, prefix: str = "", temporaries: bool = False
    ) -> Iterator[Stat]:
        """The files and folders in a folder, in any order; NotDirectoryError for a file.

        `prefix` keeps only names that start with it, and then a missing folder may just be empty.
        A recursive listing never goes through a link.
        """

    def open_random_access(
        self, url: str, *, head: int = 0, tail: int = 0, start: int = 0, known: Stat | None = None
    ) -> "RandomAccessFile":
        """Pin the file's version, or that of `known`.

        Where round trips cost, the same one fetches `head` bytes at `start` and the last `tail`.
        """

    def has_grown(self, old: Stat, new: Stat) -> bool:
        """Whether `new` is the same file as `old`, with at most more bytes at its end."""

    def open_writable(self, url: str, options: WriteOptions | None = None) -> WritableFile:
        """Begin new content, which readers see only once it is published whole."""

    def open_appendable(self, url: str, options: WriteOptions | None = None) -> WritableFile:
        """Add to a file, creating it if needed. Each `write` lands whole and exactly once."""

    def touch(self, url: str) -> None:
        """Set a file's modification time to now."""

    def create_dir(self, url: str) -> None:
        """AlreadyExistsError if there is a file or folder already."""

    def create_dirs(self, url: str) -> None:
        """Create a folder and its parents, if missing. FAILED_PRECONDITION for a file."""

    def ensure_parent(self, url: str) -> None:
        """Make it possible to write `url`, creating folders only where they must exist."""

    def delete_file(self, url: str, known: Stat | None = None) -> None:
        """Delete a file or link. Given `known`, spare a file that has replaced it since."""

    def delete_moved(self, source: Stat) -> None:
        """Delete a file that was copied elsewhere. ABORTED, and kept, if it has changed since."""

    def delete_dir(self, url: str, known: Stat | None = None) -> None:
        """Delete an empty folder. Given `known`, one that is gone or was refilled is no error."""

    def copy(self, source: Stat, target: str, *, overwrite: bool = True) -> None:
        """Copy a file within this backend. A failure leaves both untouched."""

    def rename(self, source: Stat, target: str, *, overwrite: bool = True) -> None:
        """Move a file within this backend. The source goes only once the target is whole."""

    def concatenate(self, sources: Sequence[Stat], target: str, options: WriteOptions) -> None:
        """Publish the sources' bytes, joined, as `target`. The sources stay."""


def is_known_folder(backend: Backend, url: str) -> bool:
    """False also without the permission to list, which reading or creating a file never needs."""
    try:
        found = find_stat(backend, url)
    except PermissionError:
        return False
    return found is not None and found.is_dir


def find_stat(backend: Backend, url: str) -> Stat | None:
    """The stat, or None if nothing is there. Any other failure raises."""
    try:
        return backend.stat(url)
    except (FileNotFoundError, NotDirectoryError):
        return None
