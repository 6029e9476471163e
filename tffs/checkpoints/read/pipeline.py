"""Turning a list of wanted tensors into arrays, with many requests in flight and bounded memory."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from tffs.checkpoints.arrays.dtypes import STRING, Array, as_bytes
from tffs.checkpoints.arrays.memory import allocate
from tffs.checkpoints.formats.index import Piece, blame, compare_checksum, quoted
from tffs.checkpoints.read.jobs import Job, plain_piece
from tffs.checkpoints.read.packs import Pack, pack, unpack
from tffs.checkpoints.read.pieces import prepare
from tffs.checkpoints.read.plan import Limits, Part, Paste, plan_piece
from tffs.checkpoints.read.progress import Meter
from tffs.errors import ResourceExhaustedError, UnimplementedError
from tffs.options import KIB, MIB
from tffs.runtime.random_access import Coverage, Progress, Read, start_reads
from tffs.runtime.workers import Batch

DEFAULT_MEMORY = 192 * MIB
_GROUPS_IN_FLIGHT = 6
_LONG_RUN_LOCAL, _LONG_RUN_REMOTE = 64 * KIB, MIB


def read_tensors(
    url: str,
    jobs: Sequence[Job],
    *,
    max_memory: int | None = None,
    progress: Progress | None = None,
    as_bits: bool = False,
) -> Generator[tuple[Job, Array], None, None]:
    """Yield each job's array, in order. Close the generator to stop the transfers.

    `max_memory` bounds the arrays not yet yielded together with scratch memory, but one tensor
    is always let through. Without it only scratch memory is bounded. With `as_bits`, the types
    that numpy lacks come as unsigned integers.
    """
    for job in jobs:
        if reason := job.record.unreadable:
            raise UnimplementedError(url, f"tensor {quoted(job.record.name)}: {reason}")
    prepare((job.record, piece) for job in jobs for piece in job.pieces)
    type_of, dtypes = attrgetter("bits" if as_bits else "numpy"), {j.record.dtype for j in jobs}

    def meanwhile() -> None:
        while dtypes:
            type_of(dtypes.pop())  # This may import ml_dtypes.

    total = sum(job.nbytes for job in jobs) if progress else 0
    report = partial(Meter, progress, total) if progress else None
    with closing(_transfer(url, pack(jobs), max_memory, report, meanwhile)) as arrivals:
        for job, array in arrivals:
            if isinstance(job.tag, Pack):
                yield from unpack(job.tag, array, type_of)
            else:
                yield job, array.view(type_of(job.record.dtype))
            del array  # Else it stays in memory while the next one arrives.


def _transfer(
    url: str,
    jobs: Sequence[Job],
    max_memory: int | None,
    make_meter: Callable[[int], Meter] | None,
    meanwhile: Callable[[], None],
) -> Generator[tuple[Job, Array], None, None]:
    window = max_memory or DEFAULT_MEMORY
    works, box_size = _plan(jobs, window)
    in_stages = max_memory or any(
        part.checked or isinstance(part.target, Paste) for work in works for part in work.parts
    )
    # One transfer suits the storage layer best, but then no other work can overlap with it.
    group_size = window // _GROUPS_IN_FLIGHT if in_stages else math.inf
    groups = deque(_group(works, group_size, count_results=bool(max_memory)))
    del works
    left = sum(group.size for group in groups)
    meter = make_meter(left) if make_meter else None
    for group in groups:
        if group.scratch:
            group.part_size = box_size
        elif group.parts and len(groups) > 1:
            file = group.parts[0][1].piece.source.file
            group.part_size = next(file.request_sizes(min(left, max_memory or left)))
        left -= group.size

    flying: deque[_Group] = deque()
    coverage, used = Coverage(), 0
    try:
        while groups or flying:
            while groups and (not flying or used + groups[0].cost <= window):
                flying.append(groups.popleft())
                used += flying[-1].cost
                flying[-1].start(url, coverage, meter)
            meanwhile()
            for work in flying[0].finish():
                used -= work.cost
                yield work.job, work.take()
            used -= flying.popleft().scratch_size
    finally:
        for group in flying:
            if group.batch:
                group.batch.abandon()
        for group in flying:
            if group.batch:
                group.batch.cancel()


class _Work:
    """A job under way."""

    __slots__ = ("cost", "job", "memory", "parts", "running")

    def __init__(self, job: Job, parts: list[Part]) -> None:
        self.job, self.parts = job, parts
        self.cost = 0
        self.memory: Any = None
        """Flat: the result's bytes, or its objects if they are strings."""
        self.running = (0, 0)
        """How far the current piece's checksum has come, and its value."""

    def result(self) -> Array:
        array: Array = self.memory.view(self.job.record.dtype.bits).reshape(self.job.shape)
        return array

    def take(self) -> Array:
        array, self.memory = self.result(), None
        return array

    def check(self, part: Part, data: memoryview) -> None:
        piece = part.piece
        assert piece.checksum
        if part.offset == piece.offset:
            self.running = part.offset, piece.checksum.initial
        reached, value = self.running
        if reached != part.offset:  # A view with holes in it does not cover its checksum.
            return
        self.running = part.offset + part.size, piece.checksum.update(data, value)
        if self.running[0] == piece.offset + piece.size:
            compare_checksum(self.job.record, piece, self.running[1])

    def paste(self, piece: Piece, paste: Paste, data: Array) -> None:
        if piece.decode:
            with blame(piece.source.url, self.job.record.name):
                data = piece.decode(data.data)
        where: Any = (*paste.where, ...)  # The ellipsis keeps a scalar an array.
        box = self.result()[where]
        start, strides = paste.view
        if self.job.record.dtype is STRING:
            first = data[start // data.itemsize :]
            box[...] = np.lib.stride_tricks.as_strided(first, paste.shape, strides)
        else:
            box[...] = np.ndarray(paste.shape, box.dtype, as_bytes(data), start, strides)
        for fix in piece.fixes:
            fix(box.view(self.job.record.dtype.numpy))


def _plan(jobs: Sequence[Job], window: int) -> tuple[list[_Work], int | None]:
    """The parts of each job, and a size of request that leaves their boxes in one piece."""
    stored = [piece for job in jobs for piece in job.pieces]
    if not stored:
        return [_Work(job, []) for job in jobs], None
    file = stored[0].source.file
    part_size = next(file.request_sizes(sum([piece.size for piece in stored])))
    limits = Limits(
        max(min(part_size, window // 2), 1), _LONG_RUN_REMOTE if file.max_gap else _LONG_RUN_LOCAL
    )
    works = []
    for job in jobs:
        record = job.record
        if job.ranges is None and (piece := plain_piece(record)):
            whole = Part(piece, piece.offset, piece.size, 0, piece.checksum is not None)
            parts = [whole] if piece.size else []
        else:
            ranges = tuple(map(range, record.shape)) if job.ranges is None else job.ranges
            parts = [
                part
                for piece in job.pieces
                for part in plan_piece(piece, ranges, record.dtype.itemsize, limits)
            ]
            # A box is cut at whole rows, and splitting off its last row would double the requests.
            boxes = [part.size for part in parts if isinstance(part.target, Paste)]
            part_size = max([part_size, *(min(size, 3 * limits.request) for size in boxes)])
        works.append(_Work(job, parts))
    return works, part_size


_Span = tuple[object, int, int]


def _span(part: Part) -> _Span:
    return part.piece.source, part.offset, part.size


@dataclass(slots=True)
class _Group:
    """Parts that go in one transfer."""

    begun: list[_Work] = field(default_factory=list)
    ended: list[_Work] = field(default_factory=list)
    parts: list[tuple[_Work, Part]] = field(default_factory=list)
    scratch: dict[_Span, Any] = field(default_factory=dict)
    """Keyed by range, since tensors may share one compressed block."""
    size: int = 0
    scratch_size: int = 0
    cost: int = 0
    part_size: int | None = None
    batch: Batch | None = None

    def add(self, work: _Work, part: Part) -> None:
        self.parts.append((work, part))
        if isinstance(part.target, Paste):
            if _span(part) in self.scratch:
                return
            self.scratch[_span(part)] = None
            self.scratch_size += part.size
            self.cost += part.size
        self.size += part.size

    def start(self, url: str, coverage: Coverage, progress: Progress | None) -> None:
        try:
            self._allocate()
        except MemoryError:
            need = self.scratch_size + sum(work.job.nbytes for work in self.begun)
            raise ResourceExhaustedError(
                url, f"no memory for {need:,} bytes of tensors; use names=, slices or stream()"
            ) from None
        reads, staged = [], set()
        for work, part in self.parts:
            if isinstance(part.target, Paste):
                if _span(part) in staged:
                    continue
                staged.add(_span(part))
            reads.append(Read(part.piece.source.file, part.offset, self._buffer(work, part)))
        self.batch = start_reads(
            reads, coverage=coverage, progress=progress, part_size=self.part_size
        )

    def _allocate(self) -> None:
        fresh = []
        for work in self.begun:
            if work.job.record.dtype is STRING:
                work.memory = np.empty(math.prod(work.job.shape), object)
            elif work.job.out is not None:
                work.memory = as_bytes(work.job.out)
            else:
                fresh.append(work)
        results = allocate([work.job.nbytes for work in fresh])
        for work, memory in zip(fresh, results, strict=True):
            work.memory = memory
        scratch = allocate([size for _, _, size in self.scratch])
        self.scratch = dict(zip(self.scratch, scratch, strict=True))

    def _buffer(self, work: _Work, part: Part) -> memoryview:
        if isinstance(part.target, Paste):
            return memoryview(self.scratch[_span(part)])
        return memoryview(work.memory)[part.target : part.target + part.size]

    def finish(self) -> list[_Work]:
        assert self.batch
        self.batch.wait()
        for work, part in self.parts:
            if part.checked:
                work.check(part, self._buffer(work, part))
            if isinstance(part.target, Paste):
                work.paste(part.piece, part.target, self.scratch[_span(part)])
        self.scratch.clear()
        return self.ended


def _group(works: list[_Work], size: float, *, count_results: bool) -> Iterator[_Group]:
    group = _Group()
    for work in works:
        if count_results and work.job.out is None:
            work.cost = work.job.nbytes
            if group.cost and group.cost + work.cost > size:
                yield group
                group = _Group()
        parts: Sequence[Part | None] = work.parts
        for number, part in enumerate(parts or [None]):
            if part and 0 < group.size > size - part.size and _span(part) not in group.scratch:
                yield group
                group = _Group()
            if number == 0:
                group.begun.append(work)
                group.cost += work.cost
            if part:
                group.add(work, part)
        group.ended.append(work)
    yield group
