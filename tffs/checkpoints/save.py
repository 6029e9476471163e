"""`tffs.save`."""

import math
import re
from collections.abc import Mapping
from typing import Any

from tffs.checkpoints.arrays.supply import InMemory, Supply, backend_for, framework_of, is_text
from tffs.checkpoints.formats.safetensors.header import PRIVATE_PREFIX
from tffs.checkpoints.names import quoted
from tffs.core import paths
from tffs.errors import InvalidArgumentError

_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([KMGT])(I?)B?|B)?\s*", re.IGNORECASE)


def save(
    url: paths.PathArgument,
    tensors: Mapping[str, Any],
    metadata: Mapping[str, str] | None = None,
    max_shard_size: int | str | None = None,
    format: str = "safetensors",
    *,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Write numpy, torch or JAX arrays, which must not change until this returns.

    Readers see the old checkpoint or the new one. `max_shard_size` is in bytes, or like "5GB".
    With `format="tensorflow"`, `url` is a prefix that must not be in use.
    """
    supply = InMemory(paths.resolve(url), tensors)
    is_torch = any(framework_of(value) == "torch" for value in tensors.values())
    if metadata is None and is_torch and format == "safetensors":
        metadata = {"format": "pt"}  # transformers 4 refuses metadata that lacks it.
    write(url, supply, metadata or {}, max_shard_size, format, storage_options)


def write(
    url: paths.PathArgument,
    supply: Supply,
    metadata: Mapping[str, str],
    max_shard_size: int | str | None,
    format: str,
    storage_options: Mapping[str, Any] | None,
) -> None:
    resolved, is_folder = paths.resolve(url), paths.text_of(url).endswith("/")
    if not isinstance(metadata, Mapping):
        raise InvalidArgumentError(resolved, f"metadata is a dict, not {quoted(metadata)}")
    for key, value in metadata.items():
        if not (is_text(key) and is_text(value)) or key.startswith(PRIVATE_PREFIX):
            raise InvalidArgumentError(
                resolved,
                f"metadata maps text to text, and keys starting {PRIVATE_PREFIX!r} are reserved; "
                f"got {quoted(key)}: {quoted(value)}",
            )
    limit = _parse_size(resolved, max_shard_size)
    backend = backend_for(resolved, supply, storage_options)
    if format == "safetensors":
        from tffs.checkpoints.formats.safetensors.writer import write_checkpoint

        write_checkpoint(backend, resolved, supply, metadata, limit, is_folder=is_folder)
    elif format == "tensorflow":
        from tffs.checkpoints.formats.tensorflow.bundle_writer import write_bundle

        if metadata:
            raise InvalidArgumentError(resolved, "a TensorFlow bundle cannot hold metadata")
        if is_folder or paths.parent(resolved) == resolved:
            raise InvalidArgumentError(resolved, "a TensorFlow bundle needs a prefix, not a folder")
        write_bundle(backend, resolved, supply, limit)
    else:
        raise InvalidArgumentError(
            resolved, f"format must be 'safetensors' or 'tensorflow', not {format!r}"
        )


def _parse_size(url: str, size: int | str | None) -> float:
    if size is None:
        return math.inf
    count = 0.0
    if isinstance(size, str) and (found := _SIZE.fullmatch(size)):
        power = " KMGT".index((found[2] or " ").upper())
        count = float(found[1]) * (1024 if found[3] else 1000) ** power
    elif isinstance(size, int | float) and not isinstance(size, bool):
        count = size
    if not count >= 1:
        raise InvalidArgumentError(
            url, f"max_shard_size must be a number of bytes or like '5GB' or '500MiB', not {size!r}"
        )
    return count
