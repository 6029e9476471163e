"""Tensors on their way to a file: what each is, and its bytes a bounded piece at a time."""

import math
import sys
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from tffs.checkpoints.arrays.destinations import is_torch_tensor
from tffs.checkpoints.arrays.dtypes import STRING, Array, DType, Shape, as_bytes, of_numpy
from tffs.checkpoints.arrays.frameworks import from_torch, torch_dtype
from tffs.checkpoints.arrays.tensor import Tensor
from tffs.checkpoints.names import quoted
from tffs.core import paths
from tffs.core.backend import Backend, WritableFile
from tffs.core.checksums import crc32c
from tffs.errors import InvalidArgumentError
from tffs.options import MIB
from tffs.storage import get_storage

_CHUNK = 8 * MIB
_MEMORY_FOR_COPIES = 128 * MIB


class Outgoing(NamedTuple):
    name: str
    dtype: DType
    shape: Shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Supply(Protocol):
    """The tensors to save."""

    tensors: list[Outgoing]
    is_in_memory: bool
    """Whether the values last through the save, and cost nothing to ask for twice."""
    needs_copies: bool
    """Whether an upload must hold copies of some values."""

    def values(self, wanted: Sequence[Outgoing]) -> Generator[Any, None, None]:
        """The arrays, in the order asked for."""


class InMemory:
    is_in_memory = True

    def __init__(self, url: str, tensors: Mapping[str, Any]) -> None:
        if not isinstance(tensors, Mapping):
            raise InvalidArgumentError(
                url, f"expected a dict of names and tensors, not a {type(tensors).__name__}"
            )
        self._values = dict(tensors)
        self.tensors = [describe(url, name, value) for name, value in self._values.items()]
        self.needs_copies = any(
            _own_memory(tensor, self._values[tensor.name]) is None for tensor in self.tensors
        )

    def values(self, wanted: Sequence[Outgoing]) -> Generator[Any, None, None]:
        for tensor in wanted:
            yield self._values[tensor.name]


def backend_for(url: str, supply: Supply, storage_options: Mapping[str, Any] | None) -> Backend:
    """Copies waiting for a slow link would fill the usual buffer, so they get a smaller one."""
    storage = get_storage(storage_options, url)
    # A storage that trusts its caches must make the write itself, to learn of it.
    trusts_caches = storage.options.stat_cache_max_age or storage.options.cache_max_staleness
    if supply.needs_copies and paths.is_gcs(url) and not trusts_caches:
        storage = get_storage({"buffer_memory": _MEMORY_FOR_COPIES, **(storage_options or {})})
    return storage.backend(url)


def framework_of(value: Any) -> str | None:
    """The library whose tensor this is, if it is one."""
    if isinstance(value, np.ndarray | np.generic | Tensor):
        return "numpy"
    if is_torch_tensor(value):
        return "torch"
    jax = sys.modules.get("jax")
    return "jax" if jax and isinstance(value, jax.Array) else None


def is_text(value: object) -> bool:
    """Whether it is a str that UTF-8 can carry."""
    return isinstance(value, str) and value == value.encode(errors="replace").decode()


def describe(url: str, name: Any, value: Any) -> Outgoing:
    def refuse(cause: str) -> InvalidArgumentError:
        return InvalidArgumentError(url, f"cannot save {quoted(name)}: {cause}")

    if not is_text(name):
        raise refuse("a name must be Unicode text")
    framework = framework_of(value)
    if framework is None:
        raise refuse(
            f"it is a {type(value).__name__}, not a numpy, torch or JAX array "
            "(CheckpointManager saves nested state and plain values)"
        )
    if framework == "torch":
        if value.is_meta or value.is_nested or "strided" not in str(value.layout):
            raise refuse("it is a meta, nested or sparse tensor")
        if hasattr(value, "device_mesh"):
            raise refuse("it is a DTensor; save its full_tensor()")
        dtype = torch_dtype(value)
    elif hasattr(value, "mask"):
        raise refuse("its mask would be lost")
    elif not getattr(value, "is_fully_addressable", True):
        raise refuse("parts of it are on other machines")
    else:
        dtype = of_numpy(value.dtype) if isinstance(value.dtype, np.dtype) else None
    if dtype is None:
        raise refuse(f"its type {value.dtype} is no tensor type")
    if dtype is STRING and not all(
        isinstance(item, bytes | str) for item in np.asarray(value).flat
    ):
        raise refuse("an object array may hold only bytes or str")
    return Outgoing(name, dtype, tuple(value.shape))


def chunks_of(tensor: Outgoing, value: Any) -> Iterator[tuple[memoryview, bool]]:
    """The value's bytes in C order, and for each chunk whether it is the value's own memory."""
    if not tensor.nbytes:
        return
    if (memory := _own_memory(tensor, value)) is not None:
        yield as_bytes(memory).data, True
        return
    for part in _slabs(_host_view(tensor, value), tensor.dtype.itemsize):
        yield as_bytes(_host_copy(part, tensor.dtype)).data, False


def _own_memory(tensor: Outgoing, value: Any) -> Array | None:
    """The value as an array, if it lies in this process just as it is to be stored."""
    view = _host_view(tensor, value)
    is_plain = isinstance(view, np.ndarray) and view.flags.c_contiguous and view.dtype.isnative
    return view if is_plain else None


def _host_view(tensor: Outgoing, value: Any) -> Any:
    """A numpy array where that takes no copy; else the value."""
    if isinstance(value, Tensor | np.generic | np.ndarray) or _is_jax_on_one_cpu(value):
        return np.asarray(value)
    if is_torch_tensor(value) and value.is_cpu and not (value.is_conj() or value.is_neg()):
        return from_torch(value, tensor.dtype)
    return value


def _is_jax_on_one_cpu(value: Any) -> bool:
    return framework_of(value) == "jax" and [d.platform for d in value.devices()] == ["cpu"]


def _slabs(value: Any, itemsize: int) -> Iterator[Any]:
    size = math.prod(value.shape) * itemsize
    if size <= _CHUNK:
        yield value
    elif rows := _CHUNK // (size // value.shape[0]):
        yield from (value[start : start + rows] for start in range(0, value.shape[0], rows))
    else:
        for row in range(value.shape[0]):
            yield from _slabs(value[row], itemsize)


def _host_copy(value: Any, dtype: DType) -> Array:
    array = from_torch(value, dtype) if is_torch_tensor(value) else np.asarray(value)
    return np.ascontiguousarray(array, array.dtype if array.dtype.isnative else dtype.numpy)


def write_value(writer: WritableFile, tensor: Outgoing, value: Any, *, lasting: bool) -> int:
    """Returns the CRC32C of what was written. A `lasting` value is uploaded from where it lies."""
    checksum = 0
    for chunk, is_own in chunks_of(tensor, value):
        checksum = crc32c(chunk, checksum)
        writer.write(chunk, borrow=lasting and is_own)
    return checksum


def into_shards(tensors: Sequence[Outgoing], max_size: float) -> list[list[Outgoing]]:
    shards: list[list[Outgoing]] = [[]]
    size = 0
    for tensor in tensors:
        if shards[-1] and size + tensor.nbytes > max_size:
            shards.append([])
            size = 0
        shards[-1].append(tensor)
        size += tensor.nbytes
    return shards
