"""Checkpoints: reading any format by slices, saving, and keeping training steps."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tffs.tensors.checkpoint import Checkpoint, Entry
    from tffs.tensors.filling import LoadReport
    from tffs.tensors.loading import load, open_checkpoint
    from tffs.tensors.manager import CheckpointManager
    from tffs.tensors.saving import save
    from tffs.tensors.tensor import Tensor
    from tffs.tensors.verification import VerifyReport

__all__ = [
    "Checkpoint",
    "CheckpointManager",
    "Entry",
    "LoadReport",
    "Tensor",
    "VerifyReport",
    "load",
    "open_checkpoint",
    "save",
]

# Import time counts towards a first load, so each name brings in only its own module.
_MODULES = {
    "Checkpoint": "checkpoint",
    "CheckpointManager": "manager",
    "Entry": "checkpoint",
    "LoadReport": "filling",
    "Tensor": "tensor",
    "VerifyReport": "verification",
    "load": "loading",
    "open_checkpoint": "loading",
    "save": "saving",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
