"""Files and checkpoints on local disk and Google Cloud Storage."""

import importlib
from typing import TYPE_CHECKING, Any

from tffs import errors
from tffs.files.following import follow
from tffs.files.opening import open_url as open
from tffs.options import Options

if TYPE_CHECKING:
    from tffs import gfile
    from tffs.filesystem.gcs_only import register
    from tffs.tensors import CheckpointManager, Tensor, load, open_checkpoint, save

__all__ = [
    "CheckpointManager",
    "Options",
    "Tensor",
    "errors",
    "follow",
    "gfile",
    "load",
    "open",
    "open_checkpoint",
    "register",
    "save",
]


def __getattr__(name: str) -> Any:
    # numpy and fsspec each take longer to import than all the rest, and few programs need both.
    if name == "gfile":
        return importlib.import_module("tffs.gfile")
    if name not in __all__:
        raise AttributeError(f"module 'tffs' has no attribute {name!r}")
    module = "tffs.filesystem.gcs_only" if name == "register" else "tffs.tensors"
    globals()[name] = value = getattr(importlib.import_module(module), name)
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
