"""Writes that come from the host and not from a client: a data folder, or `Emulator.put`."""

import contextlib
import functools
import hashlib
import logging
import mimetypes
import os
import stat
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from tffs_emulator.errors import ApiError
from tffs_emulator.store import Store
from tffs_emulator.store.objects import StoredObject, Target
from tffs_emulator.store.rules import check_bucket_name, check_object_name

_T = TypeVar("_T")

_logger = logging.getLogger("tffs_emulator")
_OCTETS = "application/octet-stream"


def put(
    store: Store, target: Target, chunks: Iterable[bytes | memoryview], *, md5: bool
) -> StoredObject:
    with store.blobs.draft(hashlib.md5(usedforsecurity=False) if md5 else None) as draft:
        draft.write(chunks)
        return store.objects.write(target, draft.finish(), by_client=False)


class Abandoned(Exception):
    """The server was told to stop while it loaded its data folder."""


def seed(
    store: Store,
    data: Path,
    *,
    md5: bool,
    again: bool = False,
    stopping: threading.Event | None = None,
) -> None:
    """Make a bucket of each folder in `data`, and an object of each regular file below it.

    What was loaded before and has not changed is loaded only `again`, so that a restart does not
    undo what clients have done to it. Once `stopping` is set, this raises `Abandoned`.
    """
    stopping = stopping or threading.Event()
    folders = []
    with _skip_if_refused(data):
        if not data.is_dir():
            _logger.warning("no data folder at %r", str(data))
            return
        folders = sorted(filter(Path.is_dir, data.iterdir()))
    if again:
        store.database.execute("DELETE FROM seeds")
    for folder in folders:
        with _skip_if_refused(folder):
            check_bucket_name(folder.name)
            if not _is_loaded(store, folder.name, ""):
                _require_bucket(store, folder.name)
                _mark_loaded(store, folder.name, "")
            for path in _until(stopping, _paths_below(folder)):
                with _skip_if_refused(path):
                    _seed_file(store, folder, path, md5, stopping)


def _paths_below(folder: Path) -> Iterator[Path]:
    for parent, children, files in os.walk(folder, onerror=lambda e: _report(e.filename, e)):
        children.sort()
        yield from (Path(parent, name) for name in sorted(files))


def _until(stopping: threading.Event, items: Iterable[_T]) -> Iterator[_T]:
    for item in items:
        if stopping.is_set():
            raise Abandoned
        yield item


def _seed_file(
    store: Store, folder: Path, path: Path, md5: bool, stopping: threading.Event
) -> None:
    status = path.lstat()
    if not stat.S_ISREG(status.st_mode):
        return
    bucket, name = folder.name, path.relative_to(folder).as_posix()
    check_object_name(name)
    key, stamp = f"{bucket}/{name}", f"{status.st_size} {status.st_mtime_ns}"
    if _is_loaded(store, key, stamp):
        return
    _require_bucket(store, bucket)
    content_type, encoding = mimetypes.guess_type(f"file{path.suffix}")
    fields = {"contentType": content_type if content_type and not encoding else _OCTETS}
    with path.open("rb") as file:
        chunks = iter(functools.partial(file.read, 1 << 20), b"")
        put(store, Target(bucket, name, fields), _until(stopping, chunks), md5=md5)
    _mark_loaded(store, key, stamp)


def _require_bucket(store: Store, name: str) -> None:
    if not store.buckets.find(name):
        store.buckets.create({"name": name})


def _is_loaded(store: Store, key: str, stamp: str) -> bool:
    query = "SELECT 1 FROM seeds WHERE path = ? AND stamp = ?"
    return store.database.execute(query, (key.encode(), stamp)).fetchone() is not None


def _mark_loaded(store: Store, key: str, stamp: str) -> None:
    store.database.execute("REPLACE INTO seeds VALUES (?, ?)", (key.encode(), stamp))


@contextlib.contextmanager
def _skip_if_refused(path: Path) -> Iterator[None]:
    try:
        yield
    except (ApiError, UnicodeEncodeError, PermissionError) as error:
        _report(path, error)


def _report(path: Path | str, error: Exception) -> None:
    _logger.warning("skipping %r: %s", str(path), error)
