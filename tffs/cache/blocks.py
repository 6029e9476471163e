"""An LRU cache of files' blocks, within a byte budget and a maximum staleness."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from cachetools import LRUCache

from tffs.cache.flights import Flight
from tffs.errors import InternalError, OutOfRangeError
from tffs.runtime.counters import Counters
from tffs.runtime.fork import PerProcess

Fetcher = Callable[[int, int], bytes]
"""Given an offset and a size, returns those bytes: fewer only where the file ends."""

_Key = tuple[str, int]


@dataclass(slots=True)
class _File:
    version: str
    fetched_at: dict[int, float] = field(default_factory=dict)
    """By block offset, oldest first."""
    flights: dict[int, Flight[bytes]] = field(default_factory=dict)


class _Blocks(LRUCache[_Key, bytes]):
    def __init__(self, max_size: int, on_eviction: Callable[[_Key], None]) -> None:
        super().__init__(max_size, getsizeof=len)
        self._on_eviction = on_eviction

    def popitem(self) -> tuple[_Key, bytes]:
        key, block = super().popitem()
        self._on_eviction(key)
        return key, block


class BlockCache(PerProcess):
    """Thread-safe. It holds one version of each file, so blocks of two versions never mix."""

    def __init__(
        self,
        block_size: int,
        max_size: int,
        max_staleness: float,
        counters: Counters,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.block_size, self.max_size = block_size, max_size
        self.enabled = 0 < block_size <= max_size
        self._max_staleness, self._counters, self._clock = max_staleness, counters, clock
        super().__init__()

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._files: dict[str, _File] = {}
        self._blocks = _Blocks(self.max_size, self._forget)
        self._pruning = False

    @property
    def size(self) -> int:
        return int(self._blocks.currsize)

    def holds(self, name: str) -> bool:
        return name in self._files

    def read(self, name: str, version: str, offset: int, size: int, fetch: Fetcher) -> bytes:
        """Up to `size` bytes; OutOfRangeError if the read starts at or past the end."""
        if size == 0:
            return b""
        if not self.enabled or size > self.max_size:
            return fetch(offset, size)
        first = offset - offset % self.block_size
        blocks = self.blocks(name, version, first, offset + size, fetch)
        data = b"".join(blocks)[offset - first : offset - first + size]
        if not data:
            raise OutOfRangeError(name, f"offset {offset} is at or past the end")
        return data

    def blocks(self, name: str, version: str, start: int, stop: int, fetch: Fetcher) -> list[bytes]:
        """The blocks from aligned `start` that cover up to `stop`, or to the end of the file."""
        found: list[bytes] = []
        while start < stop and (not found or len(found[-1]) == self.block_size):
            more = self._next_blocks(name, version, start, stop, fetch)
            found += more
            start += len(more) * self.block_size
        return found

    def _next_blocks(
        self, name: str, version: str, start: int, stop: int, fetch: Fetcher
    ) -> list[bytes]:
        with self._lock:
            file = self._current(name, version, start)
            block, flight = self._blocks.get((name, start)), file.flights.get(start)
            claimed: dict[int, Flight[bytes]] = {}
            # Adjacent missing blocks share a fetch, since each fetch costs a round trip.
            for offset in range(start, stop, self.block_size):
                if offset in file.fetched_at or offset in file.flights:
                    break
                claimed[offset] = file.flights[offset] = Flight()
        if claimed:
            return self._fetch(name, file, claimed, fetch)
        if flight is not None:
            block = flight.wait()
        if block is None:
            return []
        self._counters.add("cache_hits")
        return [block]

    def _current(self, name: str, version: str, offset: int) -> _File:
        file = self._files.get(name)
        if file is None or file.version != version or self._is_stale(file.fetched_at.get(offset)):
            self.remove_file(name)
            file = self._files[name] = _File(version)
        return file

    def _is_stale(self, fetched_at: float | None) -> bool:
        return fetched_at is not None and 0 < self._max_staleness < self._clock() - fetched_at

    def _fetch(
        self, name: str, file: _File, claimed: dict[int, Flight[bytes]], fetch: Fetcher
    ) -> list[bytes]:
        start, size = min(claimed), self.block_size
        self._counters.add("cache_misses", len(claimed))
        try:
            data = fetch(start, len(claimed) * size)
            blocks = {at: data[at - start : at - start + size] for at in claimed}
            with self._lock:
                if len(data) < len(claimed) * size:
                    self._check_end(name, file, start + len(data))
                self._store(name, file, blocks)
            for offset, flight in claimed.items():
                flight.succeed(blocks[offset])
        except BaseException as error:
            for flight in claimed.values():
                flight.fail(error)
            raise
        finally:
            with self._lock:
                for offset in claimed:
                    del file.flights[offset]
                self._drop_if_empty(name, file)
        return list(blocks.values())

    def _check_end(self, name: str, file: _File, end: int) -> None:
        if any(offset >= end for offset in file.fetched_at):
            self.remove_file(name)
            raise InternalError(name, f"the file ends at {end}, yet a later block was read")

    def _store(self, name: str, file: _File, blocks: dict[int, bytes]) -> None:
        if self._files.get(name) is not file:  # It was invalidated during the fetch.
            return
        for offset, block in blocks.items():
            if block:
                self._blocks[name, offset] = block
                file.fetched_at[offset] = self._clock()
        if self._max_staleness and not self._pruning:
            with suppress(RuntimeError):  # No thread starts once the interpreter is exiting.
                threading.Thread(target=self._prune_while_filled, daemon=True).start()
                self._pruning = True

    def _forget(self, key: _Key) -> None:
        name, offset = key
        del self._files[name].fetched_at[offset]
        self._drop_if_empty(name, self._files[name])

    def _drop_if_empty(self, name: str, file: _File) -> None:
        if self._files.get(name) is file and not file.fetched_at and not file.flights:
            del self._files[name]

    def remove_file(self, name: str) -> None:
        """Drop a file's blocks, and disown its fetches under way."""
        with self._lock:
            if file := self._files.pop(name, None):
                for offset in file.fetched_at:
                    del self._blocks[name, offset]

    def clear(self) -> None:
        with self._lock:
            for name in list(self._files):
                self.remove_file(name)

    def prune(self) -> None:
        """Drop every file that has a stale block."""
        with self._lock:
            for name, file in list(self._files.items()):
                if self._is_stale(next(iter(file.fetched_at.values()), None)):
                    self.remove_file(name)

    def _prune_while_filled(self) -> None:
        while True:
            time.sleep(1)
            with self._lock:
                self.prune()
                if not self._files:
                    self._pruning = False
                    return
