"""Planning reads: which requests fill which buffers. No I/O."""

import io
from collections.abc import Iterable
from dataclasses import dataclass
from operator import itemgetter

Target = tuple[int, memoryview]
"""A file offset, and the bytes of memory to fill from there."""


@dataclass(slots=True)
class Request:
    """The bytes from `start` up to `stop`, and the sorted, disjoint targets among them."""

    start: int
    stop: int
    targets: list[Target]

    @property
    def size(self) -> int:
        return self.stop - self.start


def plan_requests(targets: Iterable[Target], sizes: Iterable[int], max_gap: int) -> list[Request]:
    """Cover `targets` with requests of at most the next of `sizes` each.

    Neighbours share a request across a gap of up to `max_gap` bytes; long targets are split.
    """
    requests: list[Request] = []
    limits = iter(sizes)
    last, limit = Request(0, 0, []), 0
    for offset, buffer in sorted(targets, key=itemgetter(0)):
        while buffer:
            near = bool(requests) and 0 <= offset - last.stop <= max_gap
            if not near or offset >= limit:
                # A near gap is read even between requests, so that a checksum can span it.
                start = last.stop if near and offset - last.stop < last.size else offset
                last, limit = Request(start, offset, []), offset + next(limits)
                requests.append(last)
            if offset + len(buffer) <= limit:
                last.targets.append((offset, buffer))
                last.stop = offset + len(buffer)
                break
            last.targets.append((offset, buffer[: limit - offset]))
            last.stop = limit
            offset, buffer = limit, buffer[limit - offset :]
    return requests


def fill_from_memory(targets: Iterable[Target], start: int, held: bytes) -> list[Target]:
    """Copy in what `held`, the bytes at `start`, has for the ends of `targets`; return the rest."""
    stop, source = start + len(held), memoryview(held)
    missing = []
    for offset, buffer in targets:
        end = offset + len(buffer)
        if start <= offset < stop:
            count = min(end, stop) - offset
            buffer[:count] = source[offset - start : offset - start + count]
            offset, buffer = offset + count, buffer[count:]
        elif start < end <= stop:
            buffer[start - offset :] = source[: end - start]
            buffer = buffer[: start - offset]
        if buffer:
            missing.append((offset, buffer))
    return missing


def clamp(start: int | None, end: int | None, size: int) -> tuple[int, int]:
    """The offset and length that `data[start:end]` selects from `size` bytes."""
    first, last, _ = slice(start, end).indices(size)
    return first, max(last - first, 0)


class BytesToFill(io.BytesIO):
    """Write into `getbuffer()`, and `getvalue()` is that very memory as bytes, without a copy."""

    def __init__(self, size: int) -> None:
        super().__init__(bytes(size))

    def __del__(self) -> None:
        """Not the inherited finalizer, which fails while a traceback still holds the view."""
