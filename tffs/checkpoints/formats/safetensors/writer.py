"""Writing safetensors so that a reader sees the old checkpoint or the new one."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial

from tffs.checkpoints.arrays.supply import Outgoing, Supply, chunks_of, into_shards, write_value
from tffs.checkpoints.formats import shard_index
from tffs.checkpoints.formats.index import MAX_INDEX_BYTES, Malformed, read_index_file
from tffs.checkpoints.formats.json_text import parse_json
from tffs.checkpoints.formats.safetensors.header import METADATA_KEY, build_header
from tffs.checkpoints.names import quoted
from tffs.core import paths
from tffs.core.backend import Backend, WriteOptions, find_stat
from tffs.core.checksums import crc32c
from tffs.core.stat import Stat
from tffs.errors import InvalidArgumentError, NotFoundError, PermissionDeniedError, StatusError
from tffs.options import MIB
from tffs.runtime.workers import run_each

_SUFFIX, _INDEX_SUFFIX = ".safetensors", ".index.json"
_SHARDS_AT_ONCE = 4


def write_checkpoint(
    backend: Backend,
    url: str,
    supply: Supply,
    metadata: Mapping[str, str],
    max_shard_size: float,
    *,
    is_folder: bool,
) -> None:
    """Readers prefer the single file to the index beside it, which orders the steps below."""
    require_writable(url, supply.tensors)
    shards = into_shards(supply.tensors, max_shard_size)
    wants_index = url.endswith(_INDEX_SUFFIX)
    may_shard = max_shard_size < float("inf")
    single = _single_file_url(backend, url, is_folder=is_folder, may_shard=may_shard)
    index = single + _INDEX_SUFFIX
    backend.ensure_parent(single)
    # Each save deletes only the version it saw beforehand, so rivals cannot delete both layouts.
    if len(shards) == 1 and not wants_index:
        old_index, superseded = _read_old_index(backend, index)
        write_file(backend, single, supply, supply.tensors, metadata)
        _delete_version(backend, old_index)
    else:
        weight_map = _write_shards(backend, single, supply, shards, metadata)
        old_single, (_, superseded) = _visible(backend, single), _read_old_index(backend, index)
        with backend.open_writable(index, WriteOptions(content_type="application/json")) as writer:
            writer.write(shard_index.build(weight_map, sum(t.nbytes for t in supply.tensors)))
        _delete_version(backend, old_single)
    # Only names that a save made: another tool's shards may belong to another index too.
    ours = re.compile(re.escape(_stem(single)) + r"-[0-9a-f]{12}-\d{5,}-of-\d{5,}\.safetensors")
    folder = paths.parent(single)
    _delete(backend, [paths.join(folder, name) for name in superseded if ours.fullmatch(name)])


def require_writable(url: str, tensors: Iterable[Outgoing]) -> None:
    for name, dtype, _ in tensors:
        if not dtype.safetensors:
            raise InvalidArgumentError(
                url, f"cannot save {quoted(name)}: safetensors has no {dtype.name} type"
            )
        if name == METADATA_KEY:
            raise InvalidArgumentError(url, f"safetensors reserves the name {METADATA_KEY}")


def _single_file_url(backend: Backend, url: str, *, is_folder: bool, may_shard: bool) -> str:
    """Where the checkpoint goes if it is one file. What is there already keeps its layout."""
    if url.endswith(_INDEX_SUFFIX):
        return url.removesuffix(_INDEX_SUFFIX)
    is_named_file = url.endswith(_SUFFIX) and not is_folder
    if is_named_file and not (paths.is_local(url) and os.path.isdir(url)):
        return url
    if found := _visible(backend, url):
        is_folder = found.is_dir
    elif _visible(backend, url + _INDEX_SUFFIX):
        is_folder = False
    else:
        is_folder = is_folder or may_shard
    return paths.join(url, "model" + _SUFFIX) if is_folder else url


def _stem(single: str) -> str:
    return paths.basename(single).removesuffix(_SUFFIX)


def _write_shards(
    backend: Backend,
    single: str,
    supply: Supply,
    shards: list[list[Outgoing]],
    metadata: Mapping[str, str],
) -> dict[str, str]:
    start = f"{_stem(single)}-{os.urandom(6).hex()}"
    names = [f"{start}-{n + 1:05}-of-{len(shards):05}{_SUFFIX}" for n in range(len(shards))]
    urls = [paths.join(paths.parent(single), name) for name in names]
    try:
        run_each(
            lambda number: write_file(backend, urls[number], supply, shards[number], metadata),
            range(len(shards)),
            limit=_SHARDS_AT_ONCE if supply.is_in_memory else 1,
        )
    except BaseException:
        with suppress(StatusError):
            _delete(backend, urls)
        raise
    return {t.name: name for name, shard in zip(names, shards, strict=True) for t in shard}


def _visible(backend: Backend, url: str) -> Stat | None:
    """Someone who may only create objects can see none, and can have nothing to replace."""
    try:
        return find_stat(backend, url)
    except PermissionDeniedError:
        return None


def _read_old_index(backend: Backend, url: str) -> tuple[Stat | None, set[str]]:
    """The index there, if there is one, and the shards that it names."""
    try:
        with backend.open_random_access(url, head=MIB) as file:
            names = shard_index.shard_names(url, parse_json(read_index_file(file)))
            return file.stat, set(names.values())
    except (NotFoundError, PermissionDeniedError, InvalidArgumentError, Malformed):
        return None, set()


def _delete_version(backend: Backend, stat: Stat | None) -> None:
    if stat and not stat.is_dir:
        with suppress(NotFoundError):
            backend.delete_file(stat.url, stat)


def _delete(backend: Backend, urls: Sequence[str]) -> None:
    def delete(url: str) -> None:
        with suppress(NotFoundError):
            backend.delete_file(url)

    run_each(delete, urls)


def write_file(
    backend: Backend,
    url: str,
    supply: Supply,
    tensors: Sequence[Outgoing],
    metadata: Mapping[str, str],
) -> tuple[bytes, int]:
    """Returns the file's header and size."""
    # Gaps are illegal, so only this order keeps every tensor aligned.
    stored = sorted(tensors, key=lambda tensor: -tensor.dtype.itemsize)
    spans, size = {}, 0
    for tensor in stored:
        spans[tensor.name] = size, size + tensor.nbytes
        size += tensor.nbytes
    layout = {t.name: (t.dtype, t.shape, *spans[t.name]) for t in tensors}
    header_with = partial(build_header, layout, metadata=metadata)
    if len(header_with([0] * len(layout))) - 8 > MAX_INDEX_BYTES:
        raise InvalidArgumentError(url, "the header would pass safetensors' limit of 100 MB")

    if supply.is_in_memory:
        checksums = [_checksum(supply, tensor) for tensor in tensors]
        header = header_with(checksums)
        with backend.open_writable(url) as writer, closing(supply.values(stored)) as values:
            writer.write(header)
            for tensor in stored:
                for chunk, is_own in chunks_of(tensor, next(values)):
                    writer.write(chunk, borrow=is_own)
        return header, len(header) + size

    # The header needs the checksums, so the data goes first and the header is put before it.
    front, body = paths.temporary_beside(url), paths.temporary_beside(url)
    try:
        with backend.open_writable(body) as writer, closing(supply.values(stored)) as values:
            found = {t.name: write_value(writer, t, next(values), lasting=False) for t in stored}
        header = header_with([found[name] for name in layout])
        with backend.open_writable(front) as writer:
            writer.write(header)
        backend.concatenate([backend.stat(front), backend.stat(body)], url, WriteOptions())
    finally:
        with suppress(StatusError):
            _delete(backend, [front, body])
    return header, len(header) + size


def _checksum(supply: Supply, tensor: Outgoing) -> int:
    checksum = 0
    for chunk, _ in chunks_of(tensor, next(supply.values([tensor]))):
        checksum = crc32c(chunk, checksum)
    return checksum
