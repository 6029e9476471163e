"""Finding the tensors, by dotted name, in the inert form of what torch.save pickled."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tffs.checkpoints.arrays.dtypes import BY_NAME, DType
from tffs.checkpoints.formats.index import (
    Index,
    Malformed,
    Piece,
    Record,
    View,
    blame,
    c_strides,
    count_elements,
    swap_bytes,
)
from tffs.checkpoints.formats.torch.pickles import Global, Instance, Persistent, fields_of
from tffs.checkpoints.names import quoted

MAX_DEPTH = 100
MAX_NAME = 4096
MAX_EXPANSION = 1 << 30
"""How far, in all, views made by `expand` may outgrow the storages they repeat."""

_STORAGE_TYPES = {
    "Float": "float32",
    "Double": "float64",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Char": "int8",
    "Short": "int16",
    "Int": "int32",
    "Long": "int64",
    "Byte": "uint8",
    "Bool": "bool",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    "QInt8": "qint8",
    "QUInt8": "quint8",
    "QInt32": "qint32",
    "Untyped": "uint8",
    "QUInt4x2": "uint8",
    "QUInt2x4": "uint8",
}
_UTILS = "torch._utils._rebuild_"
_BUILDERS = {_UTILS + name for name in ("tensor", "tensor_v2", "tensor_v3", "qtensor")}
_WRAPPERS = {
    _UTILS + name for name in ("parameter", "parameter_with_state", "device_tensor_from_cpu_tensor")
}
_WITHOUT_ARRAY = {
    _UTILS + "sparse_tensor": "a sparse tensor",
    _UTILS + "meta_tensor_no_storage": "a meta tensor, which has no data",
    _UTILS + "nested_tensor": "a nested tensor",
    _UTILS + "wrapper_subclass": "a tensor subclass that wraps others, such as DTensor",
}
_MODULE_FIELDS = ("_parameters", "_buffers", "_modules")
_PLAIN = (str, int, float, bytes, type(None))


class Storage(NamedTuple):
    key: str
    dtype: DType
    nbytes: int
    skip: int
    """Bytes before the part that is used; very old files have views of storages."""


def storage_of(reference: Any) -> Storage | None:
    """What a persistent id refers to, if it is a storage."""
    match reference:
        case Persistent(("storage", Global(path), str(key), _, int(count), *view)):
            name = _STORAGE_TYPES.get(path.rpartition(".")[2].removesuffix("Storage"))
            skip = view[0][1] if view and isinstance(view[0], tuple) and view[0][2:] else 0
            if name is None or type(skip) is not int or not 0 <= skip <= count < 1 << 60:
                raise Malformed(f"it has a storage of unknown type or size, {quoted(path)}")
            dtype = BY_NAME[name]
            return Storage(key, dtype, count * dtype.itemsize, skip * dtype.itemsize)
    return None


def dtype_of(tag: Any) -> DType | None:
    dtype = BY_NAME.get(tag.path.removeprefix("torch.")) if isinstance(tag, Global) else None
    return dtype if dtype and dtype.dlpack_code is not None else None


class TensorFinder:
    """Fills an index. `locate` gives the piece that holds the whole of a storage."""

    def __init__(
        self, index: Index, locate: Callable[[Storage], Piece], operations: int, big_endian: bool
    ) -> None:
        self._index, self._locate, self._big_endian = index, locate, big_endian
        # A container can be named many times over, so a short pickle can describe a vast tree.
        self._visits_left = 16 * operations + 10_000
        self._expansion = 0
        self._path: set[int] = set()
        self._views: dict[tuple[Any, ...], list[Piece]] = {}

    def find(self, root: Any, name_if_tensor: str) -> None:
        root = _unwrap(root)
        is_tensor = isinstance(root, Instance) and root.kind in _BUILDERS
        self._visit(root, name_if_tensor if is_tensor else "", report=True)

    def _visit(self, value: Any, name: str, *, report: bool) -> None:
        """Inside an object that is reported as skipped, only tensors are of interest."""
        self._spend(1 + len(name) // 64)
        value = _unwrap(value)
        if isinstance(value, Instance) and value.kind in _BUILDERS:
            with blame(self._index.url, name):
                self._add_tensor(name, value)
        elif isinstance(value, _PLAIN) or self._is_plain_sequence(value):
            if report:
                self._index.metadata[name] = value
        elif id(value) not in self._path:
            if len(self._path) >= MAX_DEPTH:
                raise Malformed(f"{quoted(name)} is nested deeper than the limit of {MAX_DEPTH}")
            self._path.add(id(value))
            is_container = isinstance(value, list | tuple) or getattr(value, "is_mapping", False)
            if report and not is_container:
                self._index.skipped[name or "(root)"] = _describe(value)
            for key, child in self._children(value):
                self._visit(child, _join(name, key), report=report and is_container)
            self._path.remove(id(value))

    def _spend(self, visits: int) -> None:
        self._visits_left -= visits
        if self._visits_left < 0:
            raise Malformed("its pickle names the same containers too many times over")

    def _is_plain_sequence(self, value: Any) -> bool:
        if not isinstance(value, list | tuple):
            return False
        self._spend(len(value) // 8)
        return all(isinstance(item, _PLAIN) for item in value)

    def _children(self, value: Any) -> Iterable[tuple[Any, Any]]:
        if isinstance(value, list | tuple):
            return enumerate(value)
        if not isinstance(value, Instance) or value.kind in _WITHOUT_ARRAY:
            return ()
        if value.is_mapping:
            match value.args:  # Python 2 passed an OrderedDict its items.
                case (list(pairs),) if all(isinstance(p, list) and len(p) == 2 for p in pairs):
                    return [*pairs, *value.pairs()]
            return value.pairs()
        self._spend(len(value.state.items) if isinstance(value.state, Instance) else 0)
        fields = fields_of(value)
        if "_parameters" in fields:  # A whole module: use the names of its state_dict.
            return [(_UNNAMED, fields.get(key)) for key in _MODULE_FIELDS]
        return [*enumerate((*value.args, *value.items)), (_UNNAMED, value.state)]

    def _add_tensor(self, name: str, call: Instance) -> None:
        storage = storage_of(call.args[0]) if len(call.args) >= 4 else None
        if storage is None:
            raise Malformed("it does not refer to a storage")
        (offset, shape, strides), extra = call.args[1:4], call.args[4:]
        dtype: DType | None = storage.dtype
        if call.kind.endswith("v3"):
            dtype = dtype_of(extra[2]) if len(extra) > 2 else None
        elif call.kind.endswith("qtensor") and dtype and not dtype.name.startswith("q"):
            dtype = None
        if dtype is None:
            self._index.skipped[name] = "a tensor of a packed or unknown type"
            return
        if name in self._index.records:
            raise Malformed("two tensors get this name once nested keys are joined by dots")
        flags = fields_of(extra[-1]) if extra else {}
        fixes = tuple(fix for flag, fix in _FLAGS.items() if flags.get(flag) is True)
        count = count_elements(shape)
        if not (
            isinstance(strides, tuple | list)
            and len(strides) == len(shape)
            and all(type(number) is int and 0 <= number < 1 << 60 for number in (offset, *strides))
        ):
            raise Malformed("its offset or strides are not whole numbers that fit its shape")
        shape, size = tuple(shape), dtype.itemsize
        view = View(storage.skip + offset * size, tuple(stride * size for stride in strides))
        key = (storage.key, dtype, shape, view, fixes)
        if key not in self._views:
            self._views[key] = [self._piece(storage, dtype, shape, view, fixes)] if count else []
        self._index.records[name] = Record(name, dtype, shape, self._views[key])
        if call.kind.endswith("qtensor") and extra and isinstance(extra[0], tuple):
            self._path.add(marker := -len(self._path) - 1)  # Counts towards the depth.
            if len(self._path) < MAX_DEPTH:
                for label, value in zip(
                    ("scale", "zero_point", "axis"), extra[0][1:], strict=False
                ):
                    self._visit(value, _join(name, f"q_{label}"), report=True)
            self._path.remove(marker)

    def _piece(
        self, storage: Storage, dtype: DType, shape: tuple[int, ...], view: View, fixes: Any
    ) -> Piece:
        piece = self._locate(storage)
        axes = list(zip(shape, view.strides, c_strides(shape, dtype.itemsize), strict=True))
        span = dtype.itemsize + sum((length - 1) * stride for length, stride, _ in axes)
        if view.start + span > storage.nbytes:
            raise Malformed(f"it reaches past the end of its storage of {storage.nbytes:,} bytes")
        if fixes and dtype.name == "bool":
            raise Malformed("a bool tensor cannot be negated or conjugated")
        self._expansion += max(count_elements(shape) * dtype.itemsize - span, 0)
        if self._expansion > MAX_EXPANSION:
            raise Malformed("expanded views outgrow their storages by more than the limit of 1 GiB")
        is_dense = all(length == 1 or stride == dense for length, stride, dense in axes)
        return replace(
            piece,
            shape=shape,
            view=None if is_dense and span == storage.nbytes else view,
            fixes=(swap_bytes,) * self._big_endian + fixes,
        )


_UNNAMED = object()
_FLAGS = {
    "conj": lambda array: np.conjugate(array, out=array),
    "neg": lambda array: np.negative(array, out=array),
}


def _unwrap(value: Any) -> Any:
    """The plain tensor inside a parameter or a subclass, and the tuple inside a Size."""
    for _ in range(MAX_DEPTH):
        match value:
            case Instance(args=(inner, *_)) if (
                value.kind in _WRAPPERS or value.kind == "torch.Size"
            ):
                value = inner
            case Instance(
                Global("torch._tensor._rebuild_from_type_v2"), (maker, _, tuple(args), _)
            ):
                value = Instance(maker, args)
            case _:
                break
    return value


def _join(name: str, key: Any) -> str:
    if key is _UNNAMED:
        return name
    text = key if isinstance(key, str) else quoted(key) if _is_simple(key) else "?"
    if len(name) + len(text) >= MAX_NAME:
        raise Malformed(f"a name under {quoted(name)} is past the limit of {MAX_NAME} characters")
    return f"{name}.{text}" if name else text


def _is_simple(key: Any) -> bool:
    parts = key[:11] if isinstance(key, tuple) else (key,)
    return all(isinstance(part, _PLAIN) for part in parts)


def _describe(value: Any) -> str:
    if isinstance(value, Global):
        return f"a reference to {quoted(value.path)}"
    if not isinstance(value, Instance):
        return "a raw buffer or storage"
    return _WITHOUT_ARRAY.get(value.kind, f"an object made by {quoted(value.kind)}")
