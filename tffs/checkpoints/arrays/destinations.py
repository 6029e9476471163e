"""Filling memory that the caller already has: numpy arrays and torch tensors."""

import sys
from collections.abc import Hashable, Iterable
from contextlib import closing
from typing import Any

import numpy as np

from tffs.checkpoints.arrays.dtypes import STRING, Array, DType
from tffs.checkpoints.arrays.frameworks import from_torch, to_torch, torch_dtype
from tffs.checkpoints.read.jobs import Job, in_storage_order
from tffs.checkpoints.read.pipeline import DEFAULT_MEMORY, read_tensors
from tffs.runtime.random_access import Progress


def is_torch_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")  # Whoever holds a tensor has imported it.
    return torch is not None and isinstance(value, torch.Tensor)


def obstacle(target: Any, stored: DType) -> str:
    """Why `target` cannot take values of this type, if it cannot."""
    if isinstance(target, np.ndarray):
        if not target.flags.writeable:
            return "is read-only"
        if (target.dtype.kind in "OSUT" or stored is STRING) and target.dtype != stored.numpy:
            return f"is {target.dtype} and cannot hold {stored.name}"
        is_complex = target.dtype.kind == "c"
    elif not is_torch_tensor(target):
        return f"is a {type(target).__name__}, which cannot be filled in place"
    elif target.is_meta:
        return "is on the meta device and has no memory; call to_empty() first"
    elif hasattr(target, "device_mesh"):
        return "is a DTensor; load it through torch.distributed.checkpoint"
    elif torch_dtype(target) is None or "strided" not in str(target.layout):
        return "is sparse, quantized or packed"
    elif stored.dlpack_code is None:
        return f"is a torch tensor and cannot hold {stored.name}"
    else:
        is_complex = target.is_complex()
    return "is real and cannot hold complex values" * ("complex" in stored.name and not is_complex)


def identity(target: Any) -> Hashable:
    """Equal for tied weights."""
    if isinstance(target, np.ndarray) and target.size:
        return target.ctypes.data, target.shape, target.strides, target.dtype
    if is_torch_tensor(target) and "strided" in str(target.layout) and target.data_ptr():
        return target.device, target.data_ptr(), target.shape, target.stride(), target.dtype
    return id(target)


def memory_of(target: Any, stored: DType) -> Array | None:
    """The target as an array, if stored bytes can be received straight into it."""
    if isinstance(target, np.ndarray):
        fits = target.dtype == stored.numpy and target.flags.c_contiguous and stored is not STRING
        return np.asarray(target) if fits else None
    dtype = torch_dtype(target)
    is_plain = (
        target.is_cpu and target.is_contiguous() and not (target.is_conj() or target.is_neg())
    )
    return from_torch(target, dtype) if is_plain and dtype and dtype is stored else None


def copy_into(target: Any, stored: DType, array: Array) -> None:
    if isinstance(target, np.ndarray):
        np.copyto(target, array.view(stored.numpy), casting="unsafe")
        return
    torch = sys.modules["torch"]
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        target.copy_(to_torch(torch, stored, array))


def fill_tagged(url: str, jobs: Iterable[Job], progress: Progress | None = None) -> None:
    """Read each job into the array or tensor that is its tag."""
    ordered = in_storage_order(list(jobs))
    for job in ordered:
        job.out = memory_of(job.tag, job.record.dtype)
    max_memory = DEFAULT_MEMORY if any(job.out is None for job in ordered) else None
    arrivals = read_tensors(url, ordered, max_memory=max_memory, progress=progress, as_bits=True)
    with closing(arrivals):
        for job, array in arrivals:
            if job.out is None:
                copy_into(job.tag, job.record.dtype, array)
            elif is_torch_tensor(job.tag):  # So that autograd notices, as after any in-place op.
                sys.modules["torch"].autograd.graph.increment_version(job.tag)
            del array
