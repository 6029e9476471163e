"""Writes that come from the host and not from a client: a data folder, or `Emulator.put`."""

import contextlib
import functools
import hashlib
import logging
import mimetypes
from collections.abc import Iterable, Iterator
from pathlib import Path

from tffs_emulator.errors import ApiError
from tffs_emulator.store import Store
from tffs_emulator.store.objects import StoredObject, Target
from tffs_emulator.store.rules import check_bucket_name, check_object_name

_logger = logging.getLogger("tffs_emulator")
_OCTETS = "application/octet-stream"


def put(
    store: Store, target: Target, chunks: Iterable[bytes | memoryview], *, md5: bool
) -> StoredObject:
    with store.blobs.draft(hashlib.md5(usedforsecurity=False) if md5 else None) as draft:
        draft.write(chunks)
        return store.objects.write(target, draft.finish(), by_client=False)


def seed(store: Store, data: Path, *, md5: bool, again: bool = False) -> None:
    """Make a bucket of each folder in `data`, and an object of each regular file below it.

    What was loaded before and has not changed is loaded only `again`, so that a restart does not
    undo what clients have done to it.
    """
    if not data.is_dir():
        _logger.info("no data folder at %r", str(data))
        return
    if again:
        store.database.execute("DELETE FROM seeds")
    for folder in sorted(filter(Path.is_dir, data.iterdir())):
        with _skipping_refused(folder):
            check_bucket_name(folder.name)
            if not _is_loaded(store, folder.name, ""):
                _require_bucket(store, folder.name)
                _mark_loaded(store, folder.name, "")
            for path in sorted(folder.rglob("*")):
                if path.is_file() and not path.is_symlink():
                    with _skipping_refused(path):
                        _seed_file(store, folder.name, path.relative_to(folder), path, md5)


def _seed_file(store: Store, bucket: str, name: Path, path: Path, md5: bool) -> None:
    check_object_name(name.as_posix())
    status = path.stat()
    key, stamp = f"{bucket}/{name.as_posix()}", f"{status.st_size} {status.st_mtime_ns}"
    if _is_loaded(store, key, stamp):
        return
    _require_bucket(store, bucket)
    content_type, encoding = mimetypes.guess_type(f"file{path.suffix}")
    fields = {"contentType": content_type if content_type and not encoding else _OCTETS}
    with path.open("rb") as file:
        chunks = iter(functools.partial(file.read, 1 << 20), b"")
        put(store, Target(bucket, name.as_posix(), fields), chunks, md5=md5)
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
def _skipping_refused(path: Path) -> Iterator[None]:
    try:
        yield
    except (ApiError, UnicodeEncodeError, PermissionError) as error:
        _logger.warning("skipping %r: %s", str(path), error)
