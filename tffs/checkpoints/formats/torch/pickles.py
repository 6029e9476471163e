"""Reading a pickle as inert data: nothing is imported, called or hashed.

`pickle.Unpickler` with a restricted `find_class` would still let a few bytes ask for gigabytes of
memo, or crash the interpreter by hashing a deeply nested key.
"""

import io
import pickletools
from dataclasses import dataclass, field
from typing import Any

from tffs.checkpoints.formats.index import Malformed

MAX_PICKLE_BYTES = 256 << 20
MAX_OPERATIONS = 10_000_000
_MOST_INT_BITS = 4096  # Python refuses to print an integer much longer.


@dataclass(frozen=True, slots=True)
class Global:
    path: str


@dataclass(slots=True, eq=False, repr=False)
class Instance:
    """What would have been made by calling `maker`, and what was then done to it."""

    maker: Any
    args: tuple[Any, ...] = ()
    state: Any = None
    items: list[Any] = field(default_factory=list)
    """Appended values, or keys and values in turn if `is_mapping`."""
    is_mapping: bool = False

    @property
    def kind(self) -> str:
        return self.maker.path if isinstance(self.maker, Global) else "object"

    def pairs(self) -> list[tuple[Any, Any]]:
        return list(zip(self.items[::2], self.items[1::2], strict=False)) if self.is_mapping else []


@dataclass(slots=True, eq=False, repr=False)
class Persistent:
    id: Any


class CutShort(Malformed):
    """The bytes ended before the pickle did."""


def fields_of(value: Any) -> dict[str, Any]:
    """The entries of a dict that have text keys, or the attributes of another object."""
    if isinstance(value, Instance) and not value.is_mapping:
        value = value.state
    pairs = value.pairs() if isinstance(value, Instance) else []
    return {key: item for key, item in pairs if isinstance(key, str)}


class Unpickler:
    """Reads pickles that follow one another in `data`."""

    def __init__(self, data: bytes) -> None:
        self._stream, self._size = io.BytesIO(data), len(data)
        self.operations = 0
        self.persistent: list[Persistent] = []

    @property
    def position(self) -> int:
        return self._stream.tell()

    def load(self) -> Any:
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}
        try:
            for opcode, argument, _ in pickletools.genops(self._stream):
                self.operations += 1
                if self.operations > MAX_OPERATIONS:
                    raise Malformed(
                        f"its pickle is past the limit of {MAX_OPERATIONS:,} operations"
                    )
                if opcode.name in _LITERALS:
                    self._stack.append(argument)
                else:
                    self._execute(opcode.name, argument)
            return self._stack.pop()
        except (ValueError, LookupError, TypeError, OverflowError, DeprecationWarning) as error:
            if self.position >= self._size:
                raise CutShort("its pickle is truncated") from None
            raise Malformed(f"its pickle is damaged near byte {self.position:,}") from error

    def _execute(self, name: str, argument: Any) -> None:
        stack = self._stack
        match name:
            case "BINPUT" | "LONG_BINPUT" | "PUT" | "MEMOIZE":
                key = len(self._memo) if argument is None else argument
                self._memo[key & 0xFFFFFFFF] = stack[-1]
            case "BINGET" | "LONG_BINGET" | "GET":
                stack.append(self._memo[argument])
            case "MARK":
                self._marks.append(len(stack))
            case "TUPLE" | "FROZENSET":
                stack.append(tuple(self._pop_marked()))
            case "EMPTY_TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._pop(0 if name == "EMPTY_TUPLE" else int(name[-1]))))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                maker, args, *_ = self._pop(3 if name == "NEWOBJ_EX" else 2)
                stack.append(_call(maker, args))
            case "LONG" | "LONG1" | "LONG4" | "INT":
                is_short = argument.bit_length() <= _MOST_INT_BITS
                stack.append(argument if is_short else Instance(Global("builtins.int")))
            case "NEWTRUE" | "NEWFALSE":
                stack.append(name == "NEWTRUE")
            case "BINPERSID" | "PERSID":
                self.persistent.append(Persistent(stack.pop() if argument is None else argument))
                stack.append(self.persistent[-1])
            case "EMPTY_LIST" | "EMPTY_SET" | "LIST":
                stack.append(self._pop_marked() if name == "LIST" else [])
            case "EMPTY_DICT" | "DICT":
                items = self._pop_marked() if name == "DICT" else []
                stack.append(Instance(_DICT, items=items, is_mapping=True))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self._pop(1) if name == "APPEND" else self._pop_marked()
                (stack[-1] if isinstance(stack[-1], list) else self._top().items).extend(items)
            case "SETITEM" | "SETITEMS":
                items = self._pop(2) if name == "SETITEM" else self._pop_marked()
                self._top().items += items
                self._top().is_mapping = True
            case "BUILD":
                state = stack.pop()
                self._top().state = state
            case "GLOBAL":
                stack.append(_global(*argument.split(" ", 1)))
            case "STACK_GLOBAL":
                stack.append(_global(*self._pop(2)))
            case "INST" | "OBJ":
                items = self._pop_marked()
                maker = _global(*argument.split(" ", 1)) if argument else items.pop(0)
                stack.append(_call(maker, tuple(items)))
            case "STRING" | "BINSTRING" | "SHORT_BINSTRING":  # Python 2's str.
                stack.append(argument.encode("latin-1").decode(errors="surrogateescape"))
            case "POP" if not self._marks or self._marks[-1] < len(stack):
                stack.pop()
            case "POP" | "POP_MARK":
                self._pop_marked()
            case "DUP":
                stack.append(stack[-1])
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise Malformed(f"its pickle uses {name}, which needs more than the file")

    def _top(self) -> Instance:
        top = self._stack[-1]
        if not isinstance(top, Instance):
            raise TypeError("not an object")
        return top

    def _pop(self, count: int) -> list[Any]:
        if count > len(self._stack):
            raise IndexError("the stack is empty")
        start = len(self._stack) - count
        items, self._stack[start:] = self._stack[start:], []
        return items

    def _pop_marked(self) -> list[Any]:
        return self._pop(max(len(self._stack) - self._marks.pop(), 0))


_DICT = Global("builtins.dict")
_MAPPINGS = {
    *("builtins.dict", "collections.OrderedDict", "collections.defaultdict", "collections.Counter")
}
_LITERALS = {
    *("BININT", "BININT1", "BININT2", "FLOAT", "BINFLOAT", "NONE"),
    *("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}


def _global(module: Any, name: Any) -> Global:
    if not (isinstance(module, str) and isinstance(name, str)):
        raise TypeError("not a name")
    return Global(f"{'builtins' if module == '__builtin__' else module[:200]}.{name[:200]}")


def _call(maker: Any, args: Any) -> Instance:
    if not isinstance(args, tuple):
        raise TypeError("not arguments")
    instance = Instance(maker, args)
    instance.is_mapping = instance.kind in _MAPPINGS
    return instance
