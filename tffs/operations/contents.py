"""Whole files and ranges of them, as bytes."""

import os
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from tffs.core import paths
from tffs.core.ranges import BytesToFill, clamp
from tffs.core.statuses import os_errors
from tffs.errors import StatusError
from tffs.options import MIB
from tffs.runtime.random_access import RandomAccessFile, Read, read_all
from tffs.runtime.workers import run_each
from tffs.storage import Storage

# Up to here, one stream is done before a second round trip could bring in more of them.
_LARGEST_PROBE = 4 * MIB


class Slice(NamedTuple):
    """`content[start:end]` of a file."""

    url: str
    start: int | None = None
    end: int | None = None


def fetch(storage: Storage, wanted: Slice) -> bytes:
    if paths.is_local(wanted.url):
        with os_errors(wanted.url), open(wanted.url, "rb") as stream:
            if not wanted.start and wanted.end is None:  # Pipes and /proc have no size to go by.
                return stream.read()
            offset, size = clamp(wanted.start, wanted.end, os.fstat(stream.fileno()).st_size)
            stream.seek(offset)
            return stream.read(size)
    with _open_at(storage, wanted) as file:
        return file.read(*clamp(wanted.start, wanted.end, file.size))


def _open_at(storage: Storage, first: Slice) -> RandomAccessFile:
    url, start, end = first.url, first.start or 0, first.end
    if start < 0:
        return storage.backend(url).open_random_access(url, tail=min(-start, _LARGEST_PROBE))
    size = _LARGEST_PROBE if end is None or end < 0 else min(max(end - start, 0), _LARGEST_PROBE)
    return storage.backend(url).open_random_access(url, start=start, head=size)


def fetch_all(
    storage: Storage, slices: Sequence[Slice], *, keep_going: bool
) -> list[bytes | StatusError]:
    """Each file's slices come from one version. With `keep_going`, a failure is a result."""
    by_url: defaultdict[str, list[int]] = defaultdict(list)
    for index, wanted in enumerate(slices):
        by_url[wanted.url].append(index)
    results: list[bytes | StatusError] = [b""] * len(slices)

    def fetch_file(indices: list[int]) -> None:
        found: Sequence[bytes | StatusError]
        try:
            found = _fetch_from_one(storage, [slices[index] for index in indices])
        except StatusError as error:
            if not keep_going:
                raise
            found = [error] * len(indices)
        for at, index in enumerate(indices):
            results[index] = found[at]

    run_each(fetch_file, by_url.values(), storage.file_concurrency(by_url))
    return results


def _fetch_from_one(storage: Storage, slices: list[Slice]) -> list[bytes]:
    if len(slices) == 1:
        return [fetch(storage, slices[0])]
    with _open_at(storage, slices[0]) as file:
        spans = [clamp(wanted.start, wanted.end, file.size) for wanted in slices]
        results = [BytesToFill(size) for _, size in spans]
        read_all(
            Read(file, offset, result.getbuffer())
            for (offset, _), result in zip(spans, results, strict=True)
        )
    return [result.getvalue() for result in results]
