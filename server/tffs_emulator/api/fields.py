"""The `fields` parameter, which selects parts of a JSON reply."""

import functools
import re
from typing import Any

from tffs_emulator.errors import ApiError, invalid, quoted

Selector = dict[str, "Selector"]
"""The keys to keep, each with what to keep inside it. An empty selector keeps everything."""

_MAX_DEPTH = 16
_PUNCTUATION = (",", "/", "(", ")")


@functools.lru_cache(maxsize=64)
def parse_selector(text: str) -> Selector:
    tokens = re.findall(r"[,/()]|[^,/()\s]+", text)[::-1]
    selector: Selector = {}
    _parse_list(tokens, selector, text, depth=0)
    if tokens:
        raise _bad(text)
    return selector


def select(value: Any, selector: Selector) -> Any:
    if not selector or "*" in selector:
        return value
    if isinstance(value, list):
        return [select(item, selector) for item in value]
    if isinstance(value, dict):
        return {key: select(value[key], inner) for key, inner in selector.items() if key in value}
    return value


def _parse_list(tokens: list[str], into: Selector, text: str, depth: int) -> None:
    _parse_path(tokens, into, text, depth)
    while _skip(tokens, ","):
        _parse_path(tokens, into, text, depth)


def _parse_path(tokens: list[str], into: Selector, text: str, depth: int) -> None:
    if depth > _MAX_DEPTH or not tokens or tokens[-1] in _PUNCTUATION:
        raise _bad(text)
    inner = into.setdefault(tokens.pop(), {})
    if _skip(tokens, "/"):
        _parse_path(tokens, inner, text, depth + 1)
    elif _skip(tokens, "("):
        _parse_list(tokens, inner, text, depth + 1)
        if not _skip(tokens, ")"):
            raise _bad(text)
    else:
        inner["*"] = {}


def _skip(tokens: list[str], token: str) -> bool:
    return bool(tokens and tokens[-1] == token and tokens.pop())


def _bad(text: str) -> ApiError:
    return invalid(f"Invalid field selection {quoted(text)}", reason="invalidParameter")
