"""What a path's spelling says beyond its name: a folder, or a generation."""

import numbers
import re
from typing import NamedTuple

from tffs.errors import InvalidArgumentError, NotFoundError
from tffs.operations.delete import NotAFileError

Generation = int | str | None

_FRAGMENT = re.compile(r"([^/]+/.+)#([0-9]+)", re.DOTALL)
_QUERY = re.compile(r"([^/]+/[^?]+)\?(?:[^#]*?&)??generation=([0-9]+)(?:&[^#]*)?#?", re.DOTALL)


class NoObjectError(NotFoundError, NotAFileError):
    """A folder was named for an object, which in a bucket is also a FileNotFoundError."""


class Name(NamedTuple):
    """A user's path, understood."""

    url: str
    is_folder: bool = False
    generation: str | None = None


class FolderName(str):
    """A name that has lost its trailing slash, and still stands only for a folder.

    `fsspec.open` and `url_to_fs` strip a path before the filesystem's methods see it, and their
    callers go on to join names to it, so the slash cannot stay in the text.
    """

    __slots__ = ()


def split_generation(name: str) -> tuple[str, str | None]:
    """Take gcsfs's `#123` or `?generation=123` off the end of `bucket/key`."""
    found = _FRAGMENT.fullmatch(name) or _QUERY.fullmatch(name)
    return (found[1], found[2]) if found else (name, None)


def one_generation(url: str, *given: Generation) -> str | None:
    """The generation that a path and an argument agree on."""
    distinct = set()
    for it in given:
        if it is None:
            continue
        if not (isinstance(it, numbers.Integral | str) and re.fullmatch("[0-9]+", str(it))):
            raise InvalidArgumentError(url, f"generation must be a whole number, not {it!r}")
        distinct.add(str(int(it)))
    if len(distinct) > 1:
        raise InvalidArgumentError(url, "generation differs from the one that the path names")
    return distinct.pop() if distinct else None
