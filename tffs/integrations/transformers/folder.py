"""A model's folder, whose files change together although storage replaces one at a time.

A save uploads each file under a staging name, and then creates a record that lists them. That
is the moment it takes effect. The files then move to their own names and the record is deleted.
While a record exists, readers take the staged files that it lists. The next save finishes the
moves of one that was killed.
"""

import json
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from tffs.checkpoints.formats.index import Malformed, blame, read_index_file
from tffs.checkpoints.formats.json_text import parse_json
from tffs.checkpoints.formats.sources import is_safe_name
from tffs.checkpoints.write import litter
from tffs.core import paths
from tffs.core.backend import ABSENT, Backend, MissingBucketError, WriteOptions
from tffs.core.stat import Stat
from tffs.errors import (
    AbortedError,
    AlreadyExistsError,
    NotFoundError,
    PermissionDeniedError,
    StatusError,
    UnimplementedError,
)
from tffs.integrations.transformers import file_names
from tffs.runtime.random_access import RandomAccessFile
from tffs.runtime.workers import run_each

RECORD, _VERSION = "tffs-save.json", 1
_STAGED = re.compile(r".+\.tffs-[0-9a-f]{12}")
_ABANDONED_NS = 24 * 3600 * 10**9
_UPLOADS_AT_ONCE = 4

Writer = Callable[[str], object]
"""Writes one file at the URL that it is given."""


class _Save(NamedTuple):
    id: str
    names: list[str]

    def staged(self, name: str) -> str:
        return f"{name}.tffs-{self.id}"

    def replaces(self, name: str) -> bool:
        """Whether this is another layout of weights that the save holds."""
        family = file_names.family(name)
        is_other = family is not None and name not in self.names
        return is_other and family in map(file_names.family, self.names)


class Folder(Backend):
    """A read-only view of one state of a folder. Reading a file that has changed is ABORTED."""

    def __init__(self, backend: Backend, url: str) -> None:
        self.backend, self.url, self.is_remote = backend, url, backend.is_remote
        backend.invalidate_all()
        found = [it for it in backend.list(url) if it.url != url]
        self.folders = [paths.basename(it.url) for it in found if it.is_dir]
        self.stored = {paths.basename(it.url): it for it in found if not it.is_dir}
        self.files = {name: it for name, it in self.stored.items() if not _STAGED.fullmatch(name)}
        """What readers should see under each name."""
        self.pending: _Save | None = None
        if record := self.files.pop(RECORD, None):
            self.pending = save = self._parse(record)
            self.files = {name: it for name, it in self.files.items() if not save.replaces(name)}
            for name in save.names:
                if staged := self.stored.get(save.staged(name)):
                    self.files[name] = staged

    def _parse(self, record: Stat) -> _Save:
        with blame(record.url):
            document: Any = parse_json(self.read(record))
            if not isinstance(document, dict) or "version" not in document:
                raise Malformed("it is not the record of a save")
            if document["version"] != _VERSION:
                raise UnimplementedError(record.url, "a newer tffs is saving here; upgrade tffs")
            names, save_id = document.get("files"), document.get("id")
            if not (isinstance(names, list) and all(map(is_safe_name, names))):
                raise Malformed("its list of files is damaged")
            return _Save(str(save_id), names)

    def read(self, file: Stat) -> bytes:
        with self._open(file, head=file.size) as opened, blame(file.url):
            return read_index_file(opened)

    def require_unchanged(self, matters: Callable[[str], bool]) -> None:
        """A listing takes time, so only a second one shows that the first saw a single state."""

        def versions(folder: Folder) -> dict[str, str]:
            return {name: it.version for name, it in folder.files.items() if matters(name)}

        now = Folder(self.backend, self.url)
        if versions(now) != versions(self) or now.pending != self.pending:
            raise AbortedError(self.url, "it changed while it was being read")

    def stat(self, url: str) -> Stat:
        if paths.parent(url) != self.url:
            return self.backend.stat_file(url)
        if not (found := self.files.get(paths.basename(url))):
            raise NotFoundError(url)
        return found

    def list(self, url: str, **_: Any) -> Iterator[Stat]:
        return iter(())

    def open_random_access(
        self, url: str, *, head: int = 0, tail: int = 0, start: int = 0, known: Stat | None = None
    ) -> RandomAccessFile:
        file = self._open(self.stat(url), head=head, tail=tail, start=start)
        if self.is_remote and head and not file.held:  # A known file opens without a request.
            file.head(head)
        return file

    def _open(self, file: Stat, **ranges: int) -> RandomAccessFile:
        try:
            known = self.backend.with_checksum(file)
            return self.backend.open_random_access(file.url, known=known, **ranges)
        except NotFoundError:
            raise AbortedError(file.url, "it was deleted while it was being read") from None


def publish(backend: Backend, url: str, save_id: str, writers: Mapping[str, Writer]) -> None:
    """Add or replace files in a folder, all of them or none. Other files stay."""
    save, record = _Save(save_id, sorted(writers, key=_move_order)), paths.join(url, RECORD)
    staged = {name: paths.join(url, save.staged(name)) for name in save.names}
    backend.ensure_parent(record)
    _tidy(backend, url)
    try:
        run_each(lambda name: writers[name](staged[name]), save.names, _UPLOADS_AT_ONCE)
        run_each(backend.stat_file, staged.values(), backend.file_concurrency)
    except BaseException:
        with suppress(StatusError):
            litter.delete_all(backend, staged.values())
        raise
    content = json.dumps({"version": _VERSION, "id": save.id, "files": save.names}).encode()
    while True:
        try:
            with backend.open_writable(record, WriteOptions(ABSENT)) as writer:
                writer.write(content)
            break
        except AlreadyExistsError:
            _finish(backend, url)
            # After a lost reply, the record that was in the way may have been this one.
            if not litter.visible_file(backend, staged[save.names[-1]]):
                return
    _finish(backend, url, save)


def _move_order(name: str) -> int:
    """Other readers go from the config to the index to the shards, so those appear in reverse."""
    if name in (file_names.CONFIG, file_names.ADAPTER_CONFIG):
        return 2
    return 1 if file_names.family(name) and not file_names.is_shard(name) else 0


def _tidy(backend: Backend, url: str) -> None:
    """Delete what saves staged and never recorded. Only age tells those from a rival's."""
    try:
        folder = _finish(backend, url)
    except MissingBucketError:
        raise
    except NotFoundError:
        return
    except PermissionDeniedError as error:
        cause = f"a save needs to list, read, create and delete here ({error.strerror})"
        raise PermissionDeniedError(url, cause) from error
    backend.sweep_drafts(url)
    for name, file in folder.stored.items():
        if _STAGED.fullmatch(name) and file.mtime_ns < time.time_ns() - _ABANDONED_NS:
            litter.delete_version(backend, file)


def _finish(backend: Backend, url: str, only: _Save | None = None) -> Folder:
    """Complete the recorded save, if there is one. Any number of processes may, at once."""
    while True:
        try:
            folder = Folder(backend, url)
            if folder.pending is None or (only and folder.pending != only):
                return folder
            _move_into_place(folder, folder.pending)
        except AbortedError:
            continue


def _move_into_place(folder: Folder, save: _Save) -> None:
    # If its record is still there, no later save can have shown up in the listing.
    folder.require_unchanged(lambda name: name in save.names)
    backend, stored = folder.backend, folder.stored
    waiting = [name for name in save.names if save.staged(name) in stored]

    def move(name: str) -> None:
        with suppress(NotFoundError):  # Another process has moved it.
            backend.rename(stored[save.staged(name)], paths.join(folder.url, name))

    shards, heads, configs = ([n for n in waiting if _move_order(n) == turn] for turn in range(3))
    for name in configs:
        # Other readers then find no model, in place of an old config with new weights.
        old = stored.get(name)
        if heads and old and folder.read(old) != folder.read(folder.files[name]):
            litter.delete_version(backend, old)
    run_each(move, shards, backend.file_concurrency)
    run_each(move, heads)
    # An index goes before its shards, so that it never names a missing one.
    for name in sorted(filter(save.replaces, stored), key=file_names.is_shard):
        litter.delete_version(backend, stored[name])
    run_each(move, configs)
    litter.delete_version(backend, stored[RECORD])
