"""What a pickle's inert calls stand for: wrapped tensors, and numpy's arrays and scalars."""

import re
from typing import Any

import numpy as np

from tffs.checkpoints.arrays.dtypes import BY_NAME, Array
from tffs.checkpoints.formats.index import Malformed, count_elements
from tffs.checkpoints.formats.torch.pickles import Global, Instance

REBUILD = "torch._utils._rebuild_"
_WRAPPERS = {
    *(REBUILD + name for name in ("parameter", "parameter_with_state")),
    REBUILD + "device_tensor_from_cpu_tensor",
    *("torch.Size", "builtins.set", "builtins.frozenset"),
    "torch.jit._pickle.restore_type_tag",
    *(f"torch.jit._pickle.build_{kind}list" for kind in ("int", "double", "bool", "tensor")),
}
_MOST_WRAPPERS = 8
_NUMBER_CODE = re.compile(r"b1|[iu][1248]|f[248]|c8|c16")


def unwrap(value: Any) -> Any:
    """The plain tensor inside a parameter or a subclass, and the number inside a numpy scalar."""
    for _ in range(_MOST_WRAPPERS):
        if type(value) is not Instance:
            break
        match value.kind.replace("._core.", ".core."), value.args:
            case kind, (inner, *_) if kind in _WRAPPERS:
                value = inner
            case "torch._tensor._rebuild_from_type_v2", (maker, _, tuple(args), _):
                value = Instance(maker, args)
            case "numpy.core.multiarray.scalar", (tag, data) if (
                dtype := _numpy_dtype(tag)
            ) and dtype.kind != "c":
                is_whole = isinstance(data, bytes) and len(data) == dtype.itemsize
                return np.frombuffer(data, dtype).item() if is_whole else value
            case _:
                break
    return value


def numpy_array(value: Instance) -> Array | None:
    """The array of numbers that this is, in its stored byte order. Others stay objects."""
    match value.kind.replace("._core.", ".core."), value.args, value.state:
        case "numpy.core.multiarray._reconstruct", (Global(path), *_), (_, shape, tag, flag, data):
            is_fortran = flag is True
            if path not in ("numpy.ndarray", "numpy.memmap", "numpy.matrix"):
                return None
        case "numpy.core.numeric._frombuffer", (data, tag, shape, "C" | "F" as order), None:
            is_fortran = order == "F"
        case _:
            return None
    if (dtype := _numpy_dtype(tag)) is None or not isinstance(data, bytes | bytearray):
        return None
    if len(data) != count_elements(shape) * dtype.itemsize:
        raise Malformed("its numpy array has another number of bytes than its shape says")
    return np.frombuffer(data, dtype).reshape(shape, order="F" if is_fortran else "C")


def _numpy_dtype(tag: Any) -> np.dtype[Any] | None:
    match tag:
        case Instance(Global("numpy.dtype"), (code, *_), (_, "<" | ">" | "|" as order, *_)):
            if isinstance(code, str) and _NUMBER_CODE.fullmatch(code):
                return np.dtype(code).newbyteorder(">" if order == ">" else "<")
            if isinstance(code, Global) and order != ">":
                known = BY_NAME.get(code.path.removeprefix("ml_dtypes."))
                return known.numpy if known and not known.is_native else None
    return None
