"""A tensor that any array library can take without a copy."""

import ctypes
from typing import Any

import numpy as np

from tffs.checkpoints.arrays.dtypes import Array, as_unsigned, of_numpy

_CPU = (1, 0)
# Where the type code lies in each kind of DLPack capsule, on a 64-bit machine.
_TYPE_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}

# Prototypes of our own, since `ctypes.pythonapi`'s are shared with every other library.
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Tensor:
    """Memory for `numpy.asarray`, `torch.from_dlpack` or `jax.numpy.from_dlpack` to share.

    `Entry.read` makes one.

    Example:
        ```python
        tensor = checkpoint["embed.weight"].read()
        array, shared = np.asarray(tensor), torch.from_dlpack(tensor)
        ```
    """

    __slots__ = ("_array",)

    def __init__(self, array: Array) -> None:
        self._array = np.asarray(array)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of its elements."""
        return self._array.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis."""
        return self._array.shape

    @property
    def nbytes(self) -> int:
        """Its size in memory."""
        return self._array.nbytes

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._array, dtype=dtype, copy=copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CPU

    def __dlpack__(self, **request: Any) -> Any:
        dtype = of_numpy(self.dtype)
        if dtype is None or dtype.dlpack_code is None:
            name = dtype.name if dtype else self.dtype
            raise BufferError(f"DLPack cannot carry {name} tensors; use numpy.asarray")
        if dtype.is_native:
            return self._array.__dlpack__(**request)
        # numpy exports no ml_dtypes type, so export the bits and then label them.
        capsule = as_unsigned(self._array).__dlpack__(**request)
        kind = _capsule_name(capsule)
        address = _capsule_pointer(capsule, kind) + _TYPE_CODE_OFFSETS[kind]
        ctypes.c_uint8.from_address(address).value = dtype.dlpack_code
        return capsule

    def __repr__(self) -> str:
        return f"tffs.Tensor(dtype={self.dtype}, shape={self.shape})"
