"""Any other fsspec URL, read-only."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import fsspec

from tffs import errors
from tffs.core import paths
from tffs.core.backend import Backend
from tffs.core.ranges import Request
from tffs.core.stat import Stat
from tffs.core.statuses import from_os_error
from tffs.options import KIB
from tffs.runtime.random_access import RandomAccessFile, past_end
from tffs.runtime.signals import shielded
from tffs.runtime.turns import Turns
from tffs.runtime.workers import Pool

# Other filesystems often raise these without an errno.
_BY_BUILTIN: dict[type[Exception], type[errors.StatusError]] = {
    FileNotFoundError: errors.NotFoundError,
    PermissionError: errors.PermissionDeniedError,
    IsADirectoryError: errors.IsDirectoryError,
    NotADirectoryError: errors.NotDirectoryError,
    ImportError: errors.UnimplementedError,
    ValueError: errors.InvalidArgumentError,
}


@contextmanager
def _as_status(url: str) -> Iterator[None]:
    try:
        yield
    except errors.StatusError:
        raise
    except Exception as error:
        for builtin, kind in _BY_BUILTIN.items():
            if isinstance(error, builtin):
                raise kind(url, "" if isinstance(error, OSError) else str(error)) from error
        if isinstance(error, OSError):
            raise from_os_error(url, error) from error
        raise errors.UnknownError(url, f"{type(error).__name__}: {error}") from error


def _describe(url: str, info: Mapping[str, Any]) -> Stat:
    return Stat(url, size=info.get("size") or 0, is_dir=info["type"] == "directory")


class _ForeignFile(RandomAccessFile):
    max_gap, pool = 64 * KIB, Pool(8)

    def __init__(self, stat: Stat, filesystem: Any, path: str) -> None:
        super().__init__(stat)
        self._filesystem, self._path = filesystem, path
        self._turns = Turns()

    def fetch(self, request: Request) -> None:
        with _as_status(self.url):
            data = self._cat(request) if self._filesystem.async_impl else self._cat_alone(request)
        if len(data) == self.size > request.size:  # A web server ignored the range.
            data = data[request.start : request.stop]
        if len(data) != request.size:
            raise past_end(self, request.start, request.size, len(data))
        for offset, buffer in request.targets:
            buffer[:] = data[offset - request.start : offset - request.start + len(buffer)]

    @shielded
    def _cat_alone(self, request: Request) -> memoryview:
        with self._turns.take():  # Only fsspec's async filesystems are known to be thread-safe.
            return self._cat(request)

    def _cat(self, request: Request) -> memoryview:
        data = self._filesystem.cat_file(self._path, start=request.start, end=request.stop)
        return memoryview(data)


class ForeignBackend(Backend):
    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = options

    def _locate(self, url: str) -> tuple[Any, str]:
        filesystem, path = fsspec.url_to_fs(url, **self._options)
        return filesystem, path

    def stat(self, url: str) -> Stat:
        with _as_status(url):
            filesystem, path = self._locate(url)
            return _describe(url, filesystem.info(path))

    def list(
        self, url: str, *, recursive: bool = False, prefix: str = "", temporaries: bool = False
    ) -> Iterator[Stat]:
        if not self.stat(url).is_dir:
            raise errors.NotDirectoryError(url)
        with _as_status(url):
            filesystem, path = self._locate(url)
            found = filesystem.find(path, None if recursive else 1, withdirs=True, detail=True)
        for name, info in found.items():
            relative = name.removeprefix(path.rstrip("/")).strip("/")
            if relative and relative.startswith(prefix):
                yield _describe(paths.join(url, relative), info)

    def open_random_access(
        self, url: str, *, head: int = 0, tail: int = 0, start: int = 0, known: Stat | None = None
    ) -> RandomAccessFile:
        stat = known or self.stat(url)
        if stat.is_dir:
            raise errors.IsDirectoryError(url)
        with _as_status(url):
            return _ForeignFile(stat, *self._locate(url))
