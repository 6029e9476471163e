"""Training state as JSON with the tensors taken out, and back.

A plain value stands for itself. Anything else is a list that starts with its kind.
"""

import base64
import json
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tffs.checkpoints.arrays.supply import framework_of
from tffs.checkpoints.formats.index import Malformed, quoted
from tffs.errors import InvalidArgumentError, StatusError

_MAX_DEPTH = 100
_SEQUENCES = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
# An LR scheduler needs its Counter back as one.
_MAPPINGS = {"Counter": Counter, "OrderedDict": OrderedDict, "dict": dict}


def flatten(url: str, state: Any) -> tuple[str, dict[str, Any]]:
    """The tree, and the tensors by the dotted names that it refers to them by."""
    tensors: dict[str, Any] = {}

    def encode(value: Any, path: tuple[Any, ...]) -> Any:
        if len(path) > _MAX_DEPTH:
            raise refuse(path[:5], f"it holds itself, or is nested deeper than {_MAX_DEPTH}")
        if framework := framework_of(value):
            name = unique = _dotted(path)
            while unique in tensors:
                unique = f"{name}#{len(tensors)}" if unique == name else unique + "#"
            tensors[unique] = value
            return ["scalar" if isinstance(value, np.generic) else framework, unique]
        if value is None or type(value) in (bool, int, str):
            return value
        if type(value) is float:
            return ["float", value.hex()]  # JSON has no NaN or infinity.
        if type(value) is bytes:
            return ["bytes", base64.b64encode(value).decode()]
        if isinstance(value, Mapping):
            kind = next((k for k, cls in _MAPPINGS.items() if isinstance(value, cls)), "dict")
            pairs = [[encode_key(k, path), encode(v, (*path, k))] for k, v in value.items()]
            # A module's state_dict keeps the versions of its layers in this attribute.
            return [kind, pairs, encode(getattr(value, "_metadata", None), (*path, "_metadata"))]
        for kind, cls in _SEQUENCES.items():
            if isinstance(value, cls) and not hasattr(value, "_fields"):
                return [kind, [encode(item, (*path, at)) for at, item in enumerate(value)]]
        raise refuse(
            path,
            f"it is a {type(value).__name__}; state is made of dicts, lists, tuples, sets, "
            "tensors, numbers, text, bytes and None",
        )

    def encode_key(key: Any, path: tuple[Any, ...]) -> Any:
        if framework_of(key) and not isinstance(key, np.generic):
            raise refuse(path, "a tensor cannot be a key")
        return encode(key.item() if isinstance(key, np.generic) else key, path)

    def refuse(path: tuple[Any, ...], cause: str) -> InvalidArgumentError:
        return InvalidArgumentError(url, f"cannot save {quoted(_dotted(path))}: {cause}")

    return json.dumps(encode(state, ())), tensors


def _dotted(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path)) or "state"


def rebuild(text: str, tensor: Callable[[str, str], Any]) -> Any:
    """`tensor` is given the framework that a tensor was saved from, and its name."""
    try:
        return _decode(json.loads(text), tensor)
    except StatusError:
        raise
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise Malformed("its record of the training state is damaged") from error


def _decode(tree: Any, tensor: Callable[[str, str], Any]) -> Any:
    match tree:
        case None | bool() | int() | str():
            return tree
        case ["numpy" | "torch" | "jax" as framework, str(name)]:
            return tensor(framework, name)
        case ["scalar", str(name)]:
            return tensor("scalar", name)
        case ["float", str(digits)]:
            return float.fromhex(digits)
        case ["bytes", str(text)]:
            return base64.b64decode(text)
        case [str(kind), list(items)] if kind in _SEQUENCES:
            return _SEQUENCES[kind](_decode(item, tensor) for item in items)
        case [str(kind), list(pairs), versions] if kind in _MAPPINGS:
            mapping = _MAPPINGS[kind]({_decode(k, tensor): _decode(v, tensor) for k, v in pairs})
            if versions is not None and kind == "OrderedDict":
                mapping._metadata = _decode(versions, tensor)
            return mapping
    raise ValueError(f"unknown kind of value {quoted(tree)}")
