"""The one read primitive: fill these buffers from these ranges of these versions of files."""

import itertools
import threading
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple, Self

from tffs.core.checksums import combine, crc32c
from tffs.core.ranges import BytesToFill, Request, Target, fill_from_memory, plan_requests
from tffs.core.stat import Stat
from tffs.errors import DataLossError, InvalidArgumentError, OutOfRangeError
from tffs.runtime.workers import Batch, Pool, Task

_MOST_SHORT_PARTS = 8

Progress = Callable[[int], object]
"""Told each further number of bytes done; never by two threads at once."""


class RandomAccessFile(ABC):
    """One version of a file. Thread-safe. A backend supplies the abstract members."""

    max_gap = 0
    """The most unwanted bytes worth reading to save a request."""
    short_part = 0
    """If set, a lone read of a few times this size ends sooner in parts of this size."""

    def __init__(self, stat: Stat) -> None:
        self.stat = stat
        self.url, self.size = stat.url, stat.size
        self.held: dict[int, bytes] = {}
        """Bytes already fetched, by offset. Reads take these and do not fetch them again."""

    @abstractmethod
    def fetch(self, request: Request) -> int | None:
        """Fill the request's targets, and return the CRC32C of its whole span if it was taken.

        Raise AbortedError if this version of the file is gone.
        """

    @abstractmethod
    def pool_for(self, request: Request) -> Pool: ...

    @abstractmethod
    def request_sizes(self, total: int) -> Iterator[int]:
        """How large to make each request in turn, to read `total` bytes soonest."""

    def stored_checksum(self) -> int | None:
        return self.stat.crc32c

    def close(self) -> None:  # noqa: B027
        """Release what the file holds open."""

    def memory_map(self, *, private: bool = False) -> memoryview:
        """The whole file: read-only, or with `private` writable in this process alone.

        Only a local file is mapped and not copied.
        """
        if not self.size:
            raise InvalidArgumentError(self.url, "an empty file cannot be mapped")
        content = self.read(0, self.size)
        return memoryview(bytearray(content) if private else content)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fill `buffer`. Past the end, deliver the bytes there are and raise OutOfRangeError."""
        is_short = len(buffer) <= _MOST_SHORT_PARTS * self.short_part
        read_all([Read(self, offset, buffer)], part_size=self.short_part if is_short else None)

    def read(self, offset: int, size: int) -> bytes:
        """Exactly `size` bytes. Past the end, OutOfRangeError carries the bytes there were."""
        if offset < 0 or size < 0:
            raise InvalidArgumentError(self.url, f"cannot read {size} bytes at offset {offset}")
        available = min(size, max(self.size - offset, 0))
        held = self.held.get(offset, b"")
        if len(held) >= available:
            data = held[:available]
        else:
            result = BytesToFill(available)
            self.read_into(offset, result.getbuffer())
            data = result.getvalue()
        if available < size:
            error = past_end(self, offset, size, available)
            error.data = data
            raise error
        return data

    def head(self, size: int) -> bytes:
        """Up to the first `size` bytes. They are kept, and count towards the file's checksum."""
        data = self.read(0, min(size, self.size))
        if len(data) > len(self.held.get(0, b"")):
            self.held = self.held | {0: data}
        return data

    def check(self, checksum: int) -> None:
        """Compare the CRC32C of all the bytes as they were read with the stored one."""
        stored = self.stored_checksum()
        if stored is not None and checksum != stored:
            raise DataLossError(
                self.url,
                f"checksum mismatch: the bytes received have CRC32C {checksum:08x} and the stored "
                f"ones {stored:08x}, so they were corrupted in transit. Read the file again",
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def past_end(file: RandomAccessFile, offset: int, size: int, count: int) -> OutOfRangeError:
    error = OutOfRangeError(
        file.url, f"asked for {size} bytes at offset {offset}, but the file ends after {count}"
    )
    error.count = count
    return error


class Read(NamedTuple):
    file: RandomAccessFile
    offset: int
    buffer: memoryview
    """Writable, flat and of single bytes."""


class _Runs:
    """The checksums of a file's spans, joined as they meet."""

    def __init__(self) -> None:
        self._by_start: dict[int, tuple[int, int]] = {}
        self._start_by_stop: dict[int, int] = {}

    def add(self, start: int, stop: int, checksum: int) -> tuple[int, int, int]:
        """Record a span, and return the run that it is now part of."""
        if start in self._by_start or stop in self._start_by_stop:
            return start, stop, checksum  # Read before; the first reading stays in its run.
        if (before := self._start_by_stop.pop(start, None)) is not None:
            checksum = combine(self._by_start.pop(before)[1], checksum, stop - start)
            start = before
        if after := self._by_start.pop(stop, None):
            del self._start_by_stop[after[0]]
            checksum, stop = combine(checksum, after[1], after[0] - stop), after[0]
        self._by_start[start], self._start_by_stop[stop] = (stop, checksum), start
        return start, stop, checksum


class Coverage:
    """Checks a file against its stored checksum once the spans read add up to all of it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._runs: dict[RandomAccessFile, _Runs] = {}

    def add(self, file: RandomAccessFile, start: int, stop: int, checksum: int) -> None:
        if stop - start < file.size:
            with self._lock:
                if file not in self._runs:
                    self._runs[file] = _Runs()
                    for offset, held in _disjoint(file.held):
                        self._runs[file].add(offset, offset + len(held), crc32c(held))
                start, stop, checksum = self._runs[file].add(start, stop, checksum)
        if stop - start == file.size:
            file.check(checksum)


def _disjoint(held: dict[int, bytes]) -> Iterator[tuple[int, bytes]]:
    covered = 0
    for offset, data in sorted(held.items()):
        if rest := data[max(covered - offset, 0) :]:
            covered = offset + len(data)
            yield covered - len(rest), rest


def start_reads(
    reads: Iterable[Read],
    *,
    coverage: Coverage | None = None,
    progress: Progress | None = None,
    part_size: int | None = None,
    in_order: bool = False,
) -> Batch:
    """Begin filling the buffers. They are the workers' until the batch is waited for or cancelled.

    Transfers that share a `coverage` verify together the files that they cover together.
    """
    return _start(_plan(reads, coverage or Coverage(), progress, part_size))


def read_all(
    reads: Iterable[Read], *, progress: Progress | None = None, part_size: int | None = None
) -> None:
    tasks = _plan(reads, Coverage(), progress, part_size)
    if len(tasks) == 1:
        tasks[0][1]()  # In this thread, so a small read never queues behind a large load.
    elif tasks:
        with _start(tasks) as batch:
            batch.wait()


def _start(tasks: list[tuple[Pool, Task]]) -> Batch:
    batch = Batch()
    try:
        for pool, task in tasks:
            batch.submit(pool, task)
    except BaseException:
        batch.cancel()
        raise
    return batch


def _plan(
    reads: Iterable[Read], coverage: Coverage, progress: Progress | None, part_size: int | None
) -> list[tuple[Pool, Task]]:
    wanted: defaultdict[RandomAccessFile, list[Target]] = defaultdict(list)
    total = 0
    for file, offset, buffer in reads:
        if offset < 0 or offset + len(buffer) > file.size:
            _read_beyond_bounds(file, offset, buffer)
        else:
            wanted[file].append((offset, buffer))
            total += len(buffer)

    reporting = threading.Lock()

    def run(file: RandomAccessFile, request: Request) -> None:
        if (checksum := file.fetch(request)) is not None:
            coverage.add(file, request.start, request.stop, checksum)
        if progress:
            with reporting:
                progress(_byte_count(request.targets))

    tasks: list[tuple[Pool, Task]] = []
    for file, targets in wanted.items():
        asked = _byte_count(targets)
        for offset, held in _disjoint(file.held):
            targets = fill_from_memory(targets, offset, held)
        if progress:
            progress(asked - _byte_count(targets))
        sizes = itertools.repeat(part_size) if part_size else file.request_sizes(total)
        requests = plan_requests(targets, sizes, file.max_gap)
        tasks += [(file.pool_for(request), partial(run, file, request)) for request in requests]
        total -= asked
    return tasks


def _read_beyond_bounds(file: RandomAccessFile, offset: int, buffer: memoryview) -> None:
    if offset < 0:
        raise InvalidArgumentError(file.url, f"cannot read at offset {offset}")
    if buffer:
        count = max(file.size - offset, 0)
        file.read_into(offset, buffer[:count])
        raise past_end(file, offset, len(buffer), count)


def _byte_count(targets: list[Target]) -> int:
    return sum([len(buffer) for _, buffer in targets])
