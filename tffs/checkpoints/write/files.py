"""Publishing one file, or shards and their index, so that readers see the old save or the new.

Readers prefer the single file to the index beside it. A save publishes its own layout, and then
deletes only that version of the other one which it saw beforehand. So whatever is deleted has
been outlived by a later save, and of any number of rivals the last to publish stays whole.
"""

import math
import operator
import os
import re
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from tffs.checkpoints.arrays.supply import Outgoing, Supply, into_shards
from tffs.checkpoints.formats import shard_index
from tffs.checkpoints.formats.index import Malformed, read_index_file
from tffs.checkpoints.formats.json_text import parse_json
from tffs.checkpoints.formats.table import Format, module
from tffs.checkpoints.write import litter
from tffs.core import paths
from tffs.core.backend import ABSENT, Backend, WriteOptions, find_stat
from tffs.core.stat import Stat
from tffs.errors import (
    AbortedError,
    AlreadyExistsError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    PermissionDeniedError,
    StatusError,
)
from tffs.options import MIB
from tffs.runtime.workers import run_each

SHARDS_AT_ONCE = 8
_INDEX_SUFFIX = ".index.json"


class _OldIndex(NamedTuple):
    version: str | None
    """ABSENT if there is none, and None if we may not know or it is no index."""
    stat: Stat | None = None
    shards: frozenset[str] = frozenset()


class Publication:
    def __init__(
        self, backend: Backend, url: str, format: Format, max_shard_size: float, *, is_folder: bool
    ) -> None:
        self._backend, self._writer = backend, module(format.writer)
        self._max_shard_size, self._suffix = max_shard_size, format.suffixes[0]
        self._wants_index = url.endswith(_INDEX_SUFFIX) and not is_folder
        inner = paths.join(url, format.usual_names[0])
        if self._wants_index:
            self._single = url.removesuffix(_INDEX_SUFFIX)
        else:
            self._single = inner if is_folder or self._means_folder(url, inner) else url
        self._index, self._folder = self._single + _INDEX_SUFFIX, paths.parent(self._single)
        self._stem = paths.basename(self._single).removesuffix(self._suffix)
        # Only names that a save made: another tool's shards may belong to another index too.
        self._our_shard = re.compile(
            re.escape(self._stem) + r"-([0-9a-f]{12})-\d{5,}-of-(\d{5,})" + re.escape(self._suffix)
        )

    def _means_folder(self, url: str, inner: str) -> bool:
        """What is there already keeps its layout."""
        backend = self._backend
        if url.endswith(self._suffix) and backend.is_remote:
            return False
        if backend.is_bucket(url):
            return True
        try:
            if found := find_stat(backend, url):
                return found.is_dir
        except PermissionDeniedError:  # Without a listing, only its files show a folder.
            if any(litter.visible_file(backend, inner + end) for end in ("", _INDEX_SUFFIX)):
                return True
        if url.endswith(self._suffix) or self._max_shard_size == math.inf:
            return False
        return not litter.visible_file(backend, url + _INDEX_SUFFIX)

    def publish(self, supply: Supply, metadata: Mapping[str, str]) -> None:
        backend = self._backend
        shards = into_shards(supply.tensors, self._max_shard_size)
        backend.ensure_parent(self._single)
        litter.sweep(backend, self._folder, self._our_shard, self._shards_to_keep)
        if len(shards) == 1 and not self._wants_index:
            self._publish_single(supply, metadata)
        else:
            with litter.in_progress(backend, self._index):
                self._publish_shards(supply, shards, metadata)

    def _publish_single(self, supply: Supply, metadata: Mapping[str, str]) -> None:
        old = _OldIndex(None)

        def look() -> None:  # While the last parts go up, so that it costs no time.
            nonlocal old
            old = self._read_index()

        self._writer.write_file(self._backend, self._single, supply, supply.tensors, metadata, look)
        litter.delete_version(self._backend, old.stat)
        self._delete_shards(old.shards)

    def _publish_shards(
        self, supply: Supply, shards: list[list[Outgoing]], metadata: Mapping[str, str]
    ) -> None:
        backend, start = self._backend, f"{self._stem}-{os.urandom(6).hex()}"
        named = {
            f"{start}-{number:05}-of-{len(shards):05}{self._suffix}": shard
            for number, shard in enumerate(shards, 1)
        }

        def write_shard(name: str) -> None:
            url = paths.join(self._folder, name)
            self._writer.write_file(backend, url, supply, named[name], metadata)

        looks: list[Any] = [partial(litter.visible_file, backend, self._single), self._read_index]
        try:
            run_each(write_shard, named, SHARDS_AT_ONCE if supply.is_in_memory else 1)
            old_single, old = run_each(operator.call, looks, backend.file_concurrency)
        except BaseException:
            with suppress(StatusError):
                self._delete_shards(named)
            raise
        weight_map = {tensor.name: name for name, shard in named.items() for tensor in shard}
        total_size = sum(map(self._writer.stored_size, supply.tensors))
        # Unconditional, a retry could bring this index back after a rival had deleted its shards.
        options = WriteOptions(old.version, content_type="application/json")
        try:
            with backend.open_writable(self._index, options) as writer:
                writer.write(shard_index.build(weight_map, total_size))
        except (AlreadyExistsError, FailedPreconditionError):
            now = self._read_index()
            if now.version == old.version:
                raise
            # A rival published at the same moment, which is as if it had replaced this save.
            self._delete_shards(named.keys() - now.shards)
            if not now.stat:
                if litter.visible_file(backend, self._single) or self._read_index().stat:
                    return
                raise AbortedError(self._index, "it was deleted during this save") from None
            old = old._replace(shards=old.shards - now.shards)
        litter.delete_version(backend, old_single)
        self._delete_shards(old.shards)

    def _read_index(self) -> _OldIndex:
        try:
            with self._backend.open_random_access(self._index, head=MIB) as file:
                names = shard_index.shard_names(self._index, parse_json(read_index_file(file)))
                return _OldIndex(file.stat.version, file.stat, frozenset(names.values()))
        except NotFoundError:
            return _OldIndex(ABSENT)
        except (PermissionDeniedError, InvalidArgumentError, AbortedError, Malformed):
            return _OldIndex(None)

    def _delete_shards(self, names: Collection[str]) -> None:
        ours = filter(self._our_shard.fullmatch, names)
        litter.delete_all(self._backend, [paths.join(self._folder, name) for name in ours])

    def _shards_to_keep(self, names: Collection[str]) -> Collection[str]:
        index = self._read_index()
        if index.version is None:
            return names
        if index.stat or litter.visible_file(self._backend, self._single):
            return index.shards
        # A full set of shards loads without its index, so it is this folder's checkpoint.
        found = [shard for name in names if (shard := self._our_shard.fullmatch(name))]
        counts = Counter(shard[1] for shard in found)
        return [shard[0] for shard in found if counts[shard[1]] == int(shard[2])]
