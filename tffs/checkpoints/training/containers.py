"""The kinds of container that training state is made of: taking one apart, and making its like."""

import copy
import dataclasses
import sys
from argparse import Namespace
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping, MutableMapping
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NamedTuple

SEQUENCES: dict[str, Any] = {
    "list": list,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "deque": deque,
}
# An LR scheduler needs its Counter back as one.
MAPPINGS: dict[str, Any] = {"Counter": Counter, "OrderedDict": OrderedDict, "dict": dict}
NAMESPACES: dict[str, Any] = {"Namespace": Namespace, "SimpleNamespace": SimpleNamespace}
OBJECT = "object"
"""The kind of a container whose class only a template can give back."""


class Container(NamedTuple):
    kind: str
    children: Mapping[Any, Any]
    """By key, field name or position."""
    remake: Callable[[dict[Any, Any]], Any]
    """A container of the same class with other children, given in the same order."""


def take_apart(value: Any) -> Container | None:
    """None if it is no container."""
    cls = type(value)
    if isinstance(value, tuple) and hasattr(cls, "_fields"):
        fields = dict(zip(cls._fields, value, strict=True))
        return Container(OBJECT, fields, lambda new: cls._make(new.values()))
    if isinstance(value, Mapping):
        kind = next((name for name, it in MAPPINGS.items() if isinstance(value, it)), "dict")
        return Container(kind, value, lambda new: _mapping_like(value, new))
    if kind := next((name for name, it in SEQUENCES.items() if isinstance(value, it)), ""):
        return Container(kind, dict(enumerate(value)), lambda new: _sequence_like(value, new))
    for kind, base in NAMESPACES.items():
        if isinstance(value, base):
            return Container(kind, vars(value), lambda new: _with_attributes(value, new))
    if node := _pytree_node(value):
        return node
    if dataclasses.is_dataclass(cls):
        names = [field.name for field in dataclasses.fields(cls)]
        fields = {name: getattr(value, name) for name in names if hasattr(value, name)}
        return Container(OBJECT, fields, lambda new: _with_attributes(value, new))
    return None


def attributes_of(value: Any, container: Container) -> dict[str, Any]:
    """What an instance holds beside its fields or items, as set by `__post_init__` or later."""
    cls = type(value)
    is_plain_dataclass = dataclasses.is_dataclass(cls) and not _pytree_node(value)
    if not (cls.__dictoffset__ and (is_plain_dataclass or isinstance(value, dict | list | deque))):
        return {}
    return {
        name: held
        for name, held in vars(value).items()
        if name not in container.children
        and name != "_metadata"
        and not isinstance(getattr(cls, name, None), cached_property)
    }


def _sequence_like(template: Any, children: dict[int, Any]) -> Any:
    if not isinstance(template, list | deque):
        return type(template)(children.values())
    made = copy.copy(template)
    made.clear()
    made.extend(children.values())
    return made


def _mapping_like(template: Mapping[Any, Any], children: dict[Any, Any]) -> Any:
    cls: Any = type(template)
    if not isinstance(template, MutableMapping):
        return cls(children)
    if isinstance(template, dict):
        made = copy.copy(template)  # It keeps a defaultdict's factory.
        made.clear()
        if cls.__dictoffset__ and vars(template) is template:  # Its items are its attributes.
            object.__setattr__(made, "__dict__", made)
    else:
        made = cls({})  # flax's State unwraps the States in it only when they are assigned.
    for key, child in children.items():
        made[key] = child
    return made


def _with_attributes(template: Any, children: dict[str, Any]) -> Any:
    """No `__init__` or `__post_init__` runs, since the saved values have been through them."""
    made = copy.copy(template)
    for name, child in children.items():
        object.__setattr__(made, name, child)
    return made


def _pytree_node(value: Any) -> Container | None:
    """A class that is registered with JAX. Its static parts, such as functions, are not state."""
    if not (jax := sys.modules.get("jax")):
        return None
    seen: list[None] = []

    def is_child(_: Any) -> bool:  # JAX asks about the root first.
        seen.append(None)
        return len(seen) > 1

    pairs, structure = jax.tree_util.tree_flatten_with_path(value, is_child)
    if structure.node_data() is None:
        return None
    children = {jax.tree_util.keystr(path, simple=True): child for path, child in pairs}
    if len(children) < len(pairs):  # Such as the keys 1 and "1".
        children = {jax.tree_util.keystr(path): child for path, child in pairs}
    return Container(OBJECT, children, lambda new: structure.unflatten(new.values()))
