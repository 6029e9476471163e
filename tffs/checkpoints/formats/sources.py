"""The files of a checkpoint, each opened once and kept to that version."""

import threading
from collections.abc import Sequence

from tffs.checkpoints.names import quoted
from tffs.core import paths
from tffs.core.backend import Backend
from tffs.core.checksums import crc32c
from tffs.errors import (
    DataLossError,
    FailedPreconditionError,
    InvalidArgumentError,
    IsDirectoryError,
    NotDirectoryError,
    NotFoundError,
    PermissionDeniedError,
    StatusError,
)
from tffs.options import KIB, MIB
from tffs.runtime.random_access import RandomAccessFile
from tffs.runtime.workers import run_each

_HEAD = 128 * KIB  # About a millisecond on one stream, and the header of a thousand tensors.


class Source:
    """A file of a checkpoint. It is opened, and so pinned, on first use."""

    def __init__(self, backend: Backend, url: str) -> None:
        self._backend, self.url = backend, url
        self._lock = threading.Lock()
        self._file: RandomAccessFile | None = None
        self._closed = False

    def open(self, *, head: int = 0, tail: int = 0) -> RandomAccessFile:
        with self._lock:
            if self._closed:
                raise FailedPreconditionError(self.url, "the checkpoint is closed")
            if self._file is None:
                self._file = self._backend.open_random_access(self.url, head=head, tail=tail)
            return self._file

    @property
    def file(self) -> RandomAccessFile:
        return self._file if self._file and not self._closed else self.open()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._file:
                self._file.close()


class Sources:
    """Hands out a checkpoint's files, one for each URL, and closes them together."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._by_url: dict[str, Source] = {}

    def at(self, url: str) -> Source:
        return self._by_url.setdefault(url, Source(self.backend, url))

    def beside(self, source: Source, name: object) -> Source:
        """The file that an index names. A name from a file may not lead out of its folder."""
        if not is_safe_name(name):
            raise DataLossError(
                source.url, f"it names the file {quoted(name)}, which is not within its own folder"
            )
        parts = [part for part in str(name).replace("\\", "/").split("/") if part not in ("", ".")]
        return self.at(paths.join(paths.parent(source.url), "/".join(parts)))

    def close(self) -> None:
        for source in self._by_url.values():
            source.close()

    def forget(self) -> None:
        """Close every file, so that its URL can be opened afresh."""
        self.close()
        self._by_url.clear()


def is_safe_name(name: object) -> bool:
    if not isinstance(name, str) or not name.strip("./\\") or not name.isprintable():
        return False
    name = name.replace("\\", "/")
    is_absolute = name.startswith("/") or ":/" in name or "::" in name
    return not is_absolute and ".." not in name.split("/")


def open_for_index(source: Source) -> RandomAccessFile:
    """Open a file with the bytes that its index probably takes. The name is only a hint."""
    name = paths.basename(source.url)
    if name.endswith((".json", ".index", ".metadata")) or name == "checkpoint":
        return source.open(head=4 * MIB)
    if name.endswith((".safetensors", ".npy")):
        return source.open(head=_HEAD)
    file = source.open(head=_HEAD, tail=_HEAD)
    if paths.is_gcs(file.url) and _HEAD < file.size <= 2 * _HEAD:
        # The two ends meet, so no later request will complete the file and compare its checksum.
        file.check(crc32c(file.head(file.size)))
    return file


def first_existing(sources: Sources, urls: Sequence[str]) -> Source | None:
    def probe(url: str) -> Source | StatusError | None:
        try:
            open_for_index(sources.at(url))
        except (NotFoundError, IsDirectoryError, NotDirectoryError):
            return None
        except (PermissionDeniedError, InvalidArgumentError) as error:
            # Without permission to list, GCS answers 403 for a name that is not there.
            return error
        return sources.at(url)

    answers = run_each(probe, urls) if paths.is_gcs(urls[0]) else map(probe, urls)
    refusal = None
    for answer in answers:
        if isinstance(answer, Source):
            return answer
        refusal = refusal or answer
    if refusal:
        raise refusal
    return None
