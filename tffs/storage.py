"""The state that everything with the same options shares in a process."""

import threading
from collections.abc import Iterable, Mapping
from typing import Any

from cachetools import LRUCache

from tffs.backends.gcs.backend import GcsBackend
from tffs.backends.posix.backend import PosixBackend
from tffs.cache.blocks import BlockCache
from tffs.core import paths
from tffs.core.backend import Backend
from tffs.core.stat import Stat
from tffs.options import Options, read_options
from tffs.runtime.budget import MemoryBudget
from tffs.runtime.counters import Counters
from tffs.runtime.fork import PerProcess


class Storage:
    """Chooses the backend for a URL, and owns the pools, caches and counters behind it."""

    def __init__(self, options: Options, foreign_options: Mapping[str, Any] | None = None) -> None:
        self.options = options
        self.counters = Counters()
        self.budget = MemoryBudget(options.buffer_memory)
        self.blocks = BlockCache(
            options.cache_block_size,
            options.cache_max_size,
            options.cache_max_staleness,
            self.counters,
        )
        self.posix = PosixBackend()
        self.gcs = GcsBackend(options, self.counters, self.budget, self.blocks.remove_file)
        self._foreign_options = foreign_options or {}

    def backend(self, url: str) -> Backend:
        if paths.is_local(url):
            return self.posix
        if paths.is_gcs(url):
            return self.gcs
        from tffs.backends.foreign import ForeignBackend  # It imports fsspec, which is slow.

        return ForeignBackend(self._foreign_options)

    def file_concurrency(self, files: Iterable[Stat | str]) -> int:
        """How many files to stat, list or delete at once: only a network has waits to overlap."""
        remote = any(paths.is_gcs(it if isinstance(it, str) else it.url) for it in files)
        return 2 * self.options.concurrency if remote else 1

    def stats(self) -> dict[str, int]:
        return self.counters.snapshot() | {"cache_bytes": self.blocks.size}


class _Registry(PerProcess):
    def __init__(self) -> None:
        # Bounded, since each new credentials object makes a new key.
        self._storages: LRUCache[Options, Storage] = LRUCache(64)
        super().__init__()

    def _reset(self) -> None:
        self._lock = threading.Lock()

    def get(self, options: Options) -> Storage:
        with self._lock:
            if options not in self._storages:
                self._storages[options] = Storage(options)
            return self._storages[options]


_registry = _Registry()


def storage_for(options: Options) -> Storage:
    return _registry.get(options)


def get_storage(storage_options: Mapping[str, Any] | None = None, url: str = "/") -> Storage:
    """The storage for these options. If `url` is another filesystem's, they are meant for it."""
    if paths.is_local(url) or paths.is_gcs(url):
        return storage_for(read_options(storage_options))
    return Storage(read_options(None), storage_options)
