"""Objects stored with `contentEncoding: gzip`, which gcsfs gives decompressed."""

import io
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from tffs.core.backend import WriteOptions
from tffs.core.stat import Stat
from tffs.files.attributes import FsspecAttributes
from tffs.files.compression import DecompressedFile
from tffs.files.readable import open_reader
from tffs.operations import tree_copy
from tffs.operations.copy_plans import Step
from tffs.options import MIB
from tffs.runtime.random_access import Progress
from tffs.runtime.workers import check_cancelled
from tffs.storage import Storage


def is_deflated(stat: Stat) -> bool:
    return stat.details.get("contentEncoding") == "gzip"


class InflatedFile(DecompressedFile, FsspecAttributes):
    """The content of a gzip-encoded object."""

    def __init__(self, stored: Any) -> None:
        super().__init__(stored, "gzip")
        self.path, self.stat = stored.path, stored.stat

    @cached_property
    def size(self) -> int:
        """Only inflating all of it can tell."""
        position, end = self.tell(), self.seek(0, io.SEEK_END)
        self.seek(position)
        return end

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state = {"fs": self.fs} if "fs" in vars(self) else None
        return _reopen, (self._file, self.tell()), state


def _reopen(stored: Any, position: int) -> InflatedFile:
    stored.seek(0)
    file = InflatedFile(stored)
    file.seek(position)
    return file


def inflated_pieces(storage: Storage, source: Stat) -> Iterator[bytes]:
    with InflatedFile(open_reader(storage, source.url, 0, source)) as file:
        while piece := file.read(4 * MIB):
            check_cancelled()
            yield piece


def download_inflated(
    storage: Storage, steps: Sequence[Step], options: WriteOptions, track: tree_copy.Tracker
) -> None:
    def download(step: Step, progress: Progress | None) -> None:
        with storage.backend(step.target).open_writable(step.target, options) as writer:
            for piece in inflated_pieces(storage, step.source):
                writer.write(piece)
        if progress:
            progress(step.source.size)

    tree_copy.run_steps(storage, steps, download, track)
