"""Modules that a release had under other names, so that its pickles and imports still work."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

_CHECKPOINT, _LOAD = "checkpoints.checkpoint", "checkpoints.load"
_LOAD_INTO, _VERIFY = "checkpoints.read.load_into", "checkpoints.read.verify"
_MANAGER, _TENSOR = "checkpoints.training.manager", "checkpoints.arrays.tensor"

# Below `tffs`: a former module, and those that now hold its names.
_HEIRS = {
    "stat": ("core.stat",),
    "files.following": ("files.follower",),
    "files.opening": ("files.modes",),
    "files.reading": ("files.readable",),
    "files.writing": ("files.writable",),
    "tensors": (_CHECKPOINT, _LOAD, _LOAD_INTO, _VERIFY, _MANAGER, _TENSOR, "checkpoints.save"),
    "tensors.checkpoint": (_CHECKPOINT,),
    "tensors.dtypes": ("checkpoints.arrays.dtypes",),
    "tensors.filling": (_LOAD_INTO,),
    "tensors.loading": (_LOAD,),
    "tensors.manager": (_MANAGER,),
    "tensors.names": ("checkpoints.names",),
    "tensors.saving": ("checkpoints.save",),
    "tensors.tensor": (_TENSOR,),
    "tensors.verification": (_VERIFY,),
}
_RENAMED = {"open_url": "open"}


class _Finder:
    """Python asks it last, so only for modules that no longer exist."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name.startswith("tffs.") and name.removeprefix("tffs.") in _HEIRS:
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        for heir in _HEIRS[module.__name__.removeprefix("tffs.")]:
            held = vars(import_module(f"tffs.{heir}"))
            vars(module).update({name: held[name] for name in held if not name.startswith("__")})
            vars(module).update({old: held[new] for old, new in _RENAMED.items() if new in held})


def install() -> None:
    sys.meta_path.append(_Finder())
