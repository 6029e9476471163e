"""An open checkpoint, and its entries."""

import math
import warnings
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from tffs.checkpoints.arrays.dtypes import STRING, Array, as_bytes
from tffs.checkpoints.arrays.frameworks import Framework
from tffs.checkpoints.arrays.memory import allocate
from tffs.checkpoints.formats.index import Index, Record, Sources, quoted
from tffs.checkpoints.names import Names, as_patterns, choose, first_matches, listed, unknown_tensor
from tffs.checkpoints.read.jobs import Job, in_storage_order
from tffs.checkpoints.read.pipeline import DEFAULT_MEMORY, read_tensors
from tffs.checkpoints.read.progress import ProgressArgument, reporting
from tffs.checkpoints.read.selection import select, share_of, split_rows
from tffs.errors import InvalidArgumentError
from tffs.runtime.random_access import Progress

if TYPE_CHECKING:
    from tffs.checkpoints.arrays.tensor import Tensor
    from tffs.checkpoints.read.load_into import LoadReport
    from tffs.checkpoints.read.verify import VerifyReport


class Entry:
    """A tensor that has not been read. Indexing it, as one would a numpy array, reads that part."""

    def __init__(self, record: Record, framework: Framework) -> None:
        self._record, self._framework = record, framework

    @property
    def name(self) -> str:
        return self._record.name

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._record.dtype.numpy

    @property
    def dtype_name(self) -> str:
        """Also tells apart what numpy does not: `string`, `variant`, `qint8` and the like."""
        return self._record.dtype.name

    @property
    def shape(self) -> tuple[int, ...]:
        return self._record.shape

    @property
    def nbytes(self) -> int:
        """The size in memory; for strings and variants, the size as stored."""
        return self._record.nbytes

    def read(self) -> "Tensor":
        from tffs.checkpoints.arrays.tensor import Tensor

        ((_, array),) = read_tensors(self._framework.url, [Job(self._record)])
        return Tensor(array)

    def __getitem__(self, key: Any) -> Any:
        record, framework = self._record, self._framework
        framework.admit(record)
        try:
            ranges, rest = select(record.shape, key)
        except IndexError as error:
            raise IndexError(f"{framework.url}: tensor {quoted(record.name)}: {error}") from None
        runs = [ranges]
        if all(not (piece.decode or piece.view) for piece in record.pieces):
            runs, rest = split_rows(
                ranges, rest, math.prod(record.shape[1:]) * record.dtype.itemsize
            )
        whole = tuple(map(range, record.shape))
        jobs = [Job(record, None if run == whole else run) for run in runs]
        blocks = [
            block for _, block in read_tensors(framework.url, jobs, as_bits=framework.takes_bits)
        ]
        block = np.concatenate(blocks) if len(blocks) > 1 else blocks[0]
        picked = block[rest]
        if not isinstance(picked, np.ndarray) and framework.name == "numpy":
            return picked
        return framework.convert(record, _compact(np.asarray(picked, block.dtype), blocks[0]))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        # Without this numpy would read row by row, with a request for each.
        return np.asarray(self.read(), dtype=dtype)

    def __repr__(self) -> str:
        return f"Entry({self.name!r}, dtype={self.dtype_name}, shape={self.shape})"


def _compact(picked: Array, block: Array) -> Array:
    """`picked` in aligned, C-contiguous memory, as `block` is."""
    if picked.dtype == STRING.numpy:
        return picked
    is_plain = picked.flags.c_contiguous and min(picked.strides, default=0) >= 0
    if is_plain and picked.ctypes.data == block.ctypes.data:
        return picked
    (memory,) = allocate([picked.nbytes])
    memory[:] = as_bytes(np.ascontiguousarray(picked)) if picked.size else 0
    return memory.view(picked.dtype).reshape(picked.shape)


def _is_whole(number: object) -> bool:
    return isinstance(number, int | np.integer)


class Checkpoint(Mapping[str, Entry]):
    """The tensors of one version of a checkpoint, by name. `tffs.open_checkpoint` makes one."""

    def __init__(self, index: Index, sources: Sources, framework: Framework) -> None:
        self._index, self._sources, self._framework = index, sources, framework

    @property
    def url(self) -> str:
        """The file that holds the index."""
        return self._index.url

    @property
    def format(self) -> str:
        return self._index.format

    @property
    def metadata(self) -> dict[str, Any]:
        """A safetensors file's metadata, or the plain values beside a torch file's tensors."""
        return self._index.metadata

    @property
    def skipped(self) -> dict[str, str]:
        """What a whole load leaves out: each name, and why."""
        obstacles = {
            name: reason
            for name, record in self._index.records.items()
            if (reason := self._framework.obstacle(record))
        }
        return self._index.skipped | obstacles

    def __getitem__(self, name: str) -> Entry:
        if name not in self._index.records:
            raise unknown_tensor(self.url, self._index.records, name)
        return Entry(self._index.records[name], self._framework)

    def __contains__(self, name: object) -> bool:
        return name in self._index.records

    def __iter__(self) -> Iterator[str]:
        return iter(self._index.records)

    def __len__(self) -> int:
        return len(self._index.records)

    def stream(
        self,
        max_memory: int = DEFAULT_MEMORY,
        *,
        names: Names = None,
        progress: ProgressArgument = False,
    ) -> Iterator[tuple[str, Any]]:
        """Yield each name and array as it arrives, in the order they are stored.

        At most `max_memory` bytes, or one tensor if that is more, are read ahead. Every array is
        the caller's to keep.
        """
        if (
            isinstance(max_memory, bool)
            or not isinstance(max_memory, int | float)
            or max_memory < 1
        ):
            raise InvalidArgumentError(self.url, "max_memory must be a positive number of bytes")
        jobs = [Job(record) for record in self._choose(names)]
        return self._deliver(jobs, int(max_memory), progress)

    def load_shard(
        self,
        rank: int,
        world_size: int,
        split: Mapping[str, int | None],
        *,
        names: Names = None,
        progress: ProgressArgument = False,
    ) -> dict[str, Any]:
        """One rank's tensors. `split` maps names or globs to the axis to cut; the first match wins.

        Parts are as `numpy.array_split` makes them. A tensor that matches nothing comes whole.
        """
        if not (_is_whole(rank) and _is_whole(world_size) and 0 <= rank < world_size):
            raise InvalidArgumentError(self.url, f"there is no rank {rank!r} among {world_size!r}")
        axes = first_matches(self.url, self._index.records, split)
        jobs = [Job(record) for record in self._choose(names)]
        for job in jobs:
            name, shape = job.record.name, job.record.shape
            if (axis := axes.get(name)) is None:
                continue
            if not (_is_whole(axis) and -len(shape) <= axis < len(shape)):
                raise InvalidArgumentError(
                    self.url,
                    f"tensor {quoted(name)} of shape {shape} has no axis {axis!r} to split",
                )
            ranges = list(map(range, shape))
            ranges[axis] = share_of(shape[axis], rank, world_size)
            job.ranges = tuple(ranges)
        return self._collect(jobs, progress)

    def load_into(
        self,
        target: Any,
        *,
        strict: bool = True,
        prefix: str | None = None,
        progress: ProgressArgument = False,
    ) -> "LoadReport":
        """Fill a torch module, or a dict of numpy arrays or torch tensors, in place.

        Misshapen entries, and with `strict` also missing and unexpected ones, are an error before
        anything changes. `prefix` picks the part of the checkpoint to use, and is worked out if
        no name matches as it is.
        """
        from tffs.checkpoints.read.load_into import fill

        return fill(self._index, target, strict=strict, prefix=prefix, progress=progress)

    def verify(self, *, progress: ProgressArgument = False) -> "VerifyReport":
        """Read everything, and raise DataLossError unless every stored checksum matches."""
        from tffs.checkpoints.read.verify import verify

        return verify(self._index, progress)

    def close(self) -> None:
        self._sources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Checkpoint({self.url!r}, format={self.format!r}, tensors={len(self)})"

    def _choose(self, names: Names, stacklevel: int = 3) -> list[Record]:
        """The records to read. Only one asked for by its exact name must be deliverable."""
        records, patterns = self._index.records, as_patterns(names)
        matched, exact = choose(self.url, records, patterns), set(patterns or ())
        chosen, left_out = [], list(self._index.skipped if names is None else ())
        for name in matched:
            if name in exact:
                self._framework.admit(records[name])
            if self._framework.obstacle(records[name]):
                left_out.append(name)
            else:
                chosen.append(records[name])
        if left_out:
            reason = self.skipped[left_out[0]]
            warnings.warn(
                f"{self.url}: left out {listed(left_out)} ({reason}); see Checkpoint.skipped",
                stacklevel=stacklevel,
            )
        return chosen

    def _collect(self, jobs: list[Job], progress: ProgressArgument) -> dict[str, Any]:
        # Tied weights share their pieces. Reading them once also keeps them tied.
        keys = [(id(job.record.pieces), job.ranges) for job in jobs]
        distinct = dict(zip(keys, jobs, strict=True))
        max_memory = None if self._framework.device is None else DEFAULT_MEMORY
        arrays = dict(self._deliver(list(distinct.values()), max_memory, progress))
        return {
            job.record.name: arrays[distinct[key].record.name]
            for key, job in zip(keys, jobs, strict=True)
        }

    def _deliver(
        self, jobs: list[Job], max_memory: int | None, progress: ProgressArgument
    ) -> Generator[tuple[str, Any], None, None]:
        report: Progress | None
        total = sum(job.nbytes for job in jobs) if progress else 0
        with reporting(progress, "Loading", total) as report:
            ordered = in_storage_order(jobs)
            arrivals = read_tensors(
                self.url,
                ordered,
                max_memory=max_memory,
                progress=report,
                as_bits=self._framework.takes_bits,
            )
            with closing(arrivals):
                for job, array in arrivals:
                    yield job.record.name, self._framework.convert(job.record, array)
                    del array  # Else it stays in memory while the next one arrives.
