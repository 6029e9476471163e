"""A storage reader for torch.distributed.checkpoint, with which each rank reads only its share."""

import io
import pickle
from collections.abc import Mapping
from typing import Any

from tffs.checkpoints.arrays.frameworks import require, torch_dtype
from tffs.checkpoints.formats.detection import open_for_index
from tffs.checkpoints.formats.index import (
    Record,
    Source,
    Sources,
    blame,
    damaged,
    missing_shard,
    quoted,
    read_index_file,
)
from tffs.checkpoints.formats.torch.distributed import chunk_piece
from tffs.checkpoints.formats.torch.pickles import MAX_PICKLE_BYTES
from tffs.checkpoints.read.jobs import Job
from tffs.checkpoints.read.pipeline import fill_tagged
from tffs.core import paths
from tffs.errors import DataLossError, StatusError, UnimplementedError
from tffs.runtime.random_access import Read, read_all
from tffs.runtime.workers import run_each
from tffs.storage import get_storage

torch = require(__name__, "torch")
dcp = require(__name__, "torch.distributed.checkpoint")

_METADATA = "torch.distributed.checkpoint.metadata"
_ALLOWED = {
    _METADATA: {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("TensorStorageMetadata", "BytesStorageMetadata", "ChunkStorageMetadata"),
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(name for name, value in vars(torch).items() if type(value) is torch.dtype)},
    "collections": {"OrderedDict"},
    "pathlib": {"PosixPath", "PurePosixPath"},
    "pathlib._local": {"PosixPath", "PurePosixPath"},
}


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(f"it would run {quoted(f'{module}.{name}')}")
        return super().find_class(module.removesuffix("._local"), name)


class TffsReader(dcp.StorageReader):  # type: ignore[misc, name-defined]
    """Pass it to `torch.distributed.checkpoint.load` as `storage_reader`."""

    def __init__(
        self, url: paths.PathArgument, *, storage_options: Mapping[str, Any] | None = None
    ) -> None:
        self._url, self._storage_options = paths.resolve(url), storage_options
        self._metadata: Any = None

    @property
    def checkpoint_id(self) -> str:
        return self._url

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: paths.PathArgument) -> bool:
        try:
            paths.resolve(checkpoint_id)
        except StatusError:
            return False
        return True

    def reset(self, checkpoint_id: paths.PathArgument | None = None) -> None:
        self._url, self._metadata = paths.resolve(checkpoint_id or self._url), None

    def read_metadata(self, *_: Any, **kwargs: Any) -> Any:
        """A save without collectives leaves metadata for each rank, which torch then names."""
        rank = kwargs.get("rank")
        url = paths.join(self._url, ".metadata" if rank is None else f"__{rank}.metadata")
        with open_for_index(self._sources().at(url)) as file, blame(url):
            content = read_index_file(file, MAX_PICKLE_BYTES)
        try:
            metadata = _MetadataUnpickler(io.BytesIO(content)).load()
        except Exception as error:
            raise DataLossError(url, f"not a distributed checkpoint's metadata: {error}") from error
        if not isinstance(metadata, dcp.Metadata):
            raise DataLossError(url, "not a distributed checkpoint's metadata")
        return metadata

    def set_up_storage_reader(
        self, metadata: Any, is_coordinator: bool, *_: Any, **__: Any
    ) -> None:
        self._metadata = metadata

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        return plans

    def read_data(self, plan: Any, planner: Any) -> Any:
        sources = self._sources()
        try:
            shards = {item: self._shard_of(sources, item) for item in map(_index_of, plan.items)}
            run_each(_open, {shard: item.fqn for item, shard in shards.items()}.items())
            is_bytes = dcp.planner.LoadItemType.BYTE_IO
            self._read_values(shards, [i for i in plan.items if i.type == is_bytes], planner)
            self._read_tensors(shards, [i for i in plan.items if i.type != is_bytes], planner)
        finally:
            sources.close()
        done = torch.futures.Future()
        done.set_result(None)
        return done

    def _sources(self) -> Sources:
        return Sources(get_storage(self._storage_options, self._url).backend(self._url))

    def _shard_of(self, sources: Sources, index: Any) -> Source:
        place = self._metadata.storage_data[index]
        if getattr(place, "transform_descriptors", None):
            raise UnimplementedError(
                self._url,
                f"{quoted(index.fqn)} is stored through an extension, such as compression",
            )
        return sources.beside(sources.at(paths.join(self._url, ".metadata")), place.relative_path)

    def _read_values(self, shards: dict[Any, Source], items: list[Any], planner: Any) -> None:
        reads = []
        for item in items:
            place, file = self._metadata.storage_data[_index_of(item)], shards[_index_of(item)].file
            if place.offset + place.length > file.size:
                raise damaged(file.url, _index_of(item).fqn, "the file is truncated")
            reads.append(Read(file, place.offset, memoryview(bytearray(place.length))))
        read_all(reads)
        for item, read in zip(items, reads, strict=True):
            planner.load_bytes(item, io.BytesIO(read.buffer))

    def _read_tensors(self, shards: dict[Any, Source], items: list[Any], planner: Any) -> None:
        chunks = {index: self._chunk(index, shards[index]) for index in map(_index_of, items)}
        jobs = []
        for item in items:
            record, target = chunks[_index_of(item)], planner.resolve_tensor(item).detach()
            box = zip(item.storage_offsets, item.lengths, strict=True)
            job = Job(record, tuple(range(low, low + size) for low, size in box), tag=target)
            if tuple(target.shape) != job.shape:
                raise damaged(self._url, record.name, f"{job.shape} does not fit {target.shape}")
            jobs.append(job)
        fill_tagged(self._url, jobs)
        for item, job in zip(items, jobs, strict=True):
            planner.commit_tensor(item, job.tag)

    def _chunk(self, index: Any, shard: Source) -> Record:
        stored = self._metadata.state_dict_metadata[index.fqn]
        place = self._metadata.storage_data[index]
        shape = next(tuple(chunk.sizes) for chunk in stored.chunks if chunk.offsets == index.offset)
        dtype = torch_dtype(torch.empty(0, dtype=stored.properties.dtype))
        if dtype is None:
            raise UnimplementedError(self._url, f"{quoted(index.fqn)} is of a packed type")
        with blame(self._url, index.fqn):
            piece = chunk_piece(shard, place.offset, place.length, dtype, shape)
        return Record(index.fqn, dtype, shape, [] if 0 in shape else [piece])


def _index_of(item: Any) -> Any:
    return item.storage_index


def _open(holder: tuple[Source, str]) -> None:
    try:
        holder[0].open(head=1)
    except FileNotFoundError:
        raise missing_shard(holder[0].url, holder[1]) from None
