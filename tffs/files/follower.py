"""Reading a file as it grows."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

from tffs.core import paths
from tffs.core.backend import Backend, find_stat
from tffs.core.stat import Stat
from tffs.errors import AbortedError, InvalidArgumentError, IsDirectoryError, OutOfRangeError
from tffs.options import MIB
from tffs.runtime import workers
from tffs.storage import get_storage

_LARGEST_PIECE = 16 * MIB
# Read again each time, to notice a local file that was emptied and refilled between two looks.
_OVERLAP = 64


def follow(
    url: paths.PathArgument,
    *,
    start: int = 0,
    interval: float = 0.25,
    storage_options: Mapping[str, Any] | None = None,
) -> Iterator[bytes]:
    """Yield a file's bytes from `start` (if negative, before the end), and then each addition.

    It looks every `interval` seconds and never ends. When the file is replaced or truncated, it
    logs a warning and starts again from the beginning; when the file is deleted, it waits.
    """
    path = paths.resolve_own(url)
    if not (isinstance(interval, int | float) and interval > 0):
        raise InvalidArgumentError(path, f"interval must be a positive number, not {interval!r}")
    storage = get_storage({**(storage_options or {}), "stat_cache_max_age": 0})
    return _follow(storage.backend(path), path, start, interval)


def _follow(backend: Backend, url: str, start: int, interval: float) -> Iterator[bytes]:
    seen = backend.stat(url)
    if seen.is_dir:
        raise IsDirectoryError(url)
    offset = min(start, seen.size) if start >= 0 else max(seen.size + start, 0)
    recent = b""
    now: Stat | None = seen
    while True:
        if now and not now.is_dir and (now.version != seen.version or offset < now.size):
            try:
                is_same = now.version == seen.version or backend.has_grown(seen, now)
                data = _read(backend, now, offset - len(recent)) if is_same else b""
            except (AbortedError, OutOfRangeError, FileNotFoundError):
                pass  # It changed again meanwhile; the next look will tell how.
            else:
                seen = now
                if not (is_same and data.startswith(recent)):
                    logging.getLogger("tffs").warning(
                        "%r was replaced; following the new file", url
                    )
                    offset, recent = 0, b""
                elif added := data[len(recent) :]:
                    offset, recent = offset + len(added), data[-_OVERLAP:]
                    yield added
                if offset < now.size:
                    continue
        workers.sleep(interval)
        now = find_stat(backend, url)


def _read(backend: Backend, stat: Stat, offset: int) -> bytes:
    with backend.open_random_access(stat.url, known=stat) as file:
        if file.stat.version != stat.version and not backend.has_grown(stat, file.stat):
            raise AbortedError(stat.url)
        return file.read(offset, min(stat.size - offset, _LARGEST_PIECE))
