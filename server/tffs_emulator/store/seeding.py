"""Writes that come from the host and not from a client: a data folder, or `Emulator.put`."""

import functools
import hashlib
import logging
import mimetypes
from collections.abc import Iterable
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
        return store.objects.write(target, draft.finish(), limited=False)


def seed(store: Store, data: Path, *, md5: bool) -> None:
    """Make a bucket of each folder in `data`, and an object of each regular file below it."""
    if not data.is_dir():
        _logger.info("no data folder at %r", str(data))
        return
    for folder in sorted(filter(Path.is_dir, data.iterdir())):
        try:
            check_bucket_name(folder.name)
        except ApiError as error:
            _logger.warning("skipping %r: %s", str(folder), error)
            continue
        if not store.buckets.find(folder.name):
            store.buckets.create({"name": folder.name})
        for path in sorted(folder.rglob("*")):
            if path.is_file() and not path.is_symlink():
                _seed_file(store, folder, path, md5)


def _seed_file(store: Store, folder: Path, path: Path, md5: bool) -> None:
    name = path.relative_to(folder).as_posix()
    content_type, encoding = mimetypes.guess_type(f"file{path.suffix}")
    fields = {"contentType": content_type if content_type and not encoding else _OCTETS}
    try:
        check_object_name(name)
        with path.open("rb") as file:
            chunks = iter(functools.partial(file.read, 1 << 20), b"")
            put(store, Target(folder.name, name, fields), chunks, md5=md5)
    except (ApiError, UnicodeEncodeError) as error:
        _logger.warning("skipping %r: %s", str(path), error)
