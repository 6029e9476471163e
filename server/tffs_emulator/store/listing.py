"""Pages of object listings, each found by index seeks."""

import base64
import json
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from tffs_emulator.errors import invalid
from tffs_emulator.store.database import Database
from tffs_emulator.store.glob import Glob
from tffs_emulator.values import MAX_INT64, Json

PAGE_SIZE = 1000
# A glob that matches little gives a short page, so that it cannot hold up other clients.
_MAX_SCAN_SECONDS = 0.25
_AFTER_ALL_TEXT = b"\xff"  # never part of UTF-8


class Mark(NamedTuple):
    """A place in a listing. A prefix has generation 0, so it sorts before its marker object."""

    name: bytes = b""
    generation: int = 0

    @classmethod
    def from_token(cls, token: str) -> Self:
        if not token:
            return cls()
        try:
            packed = base64.b64decode(token, altchars=b"-_", validate=True)
        except ValueError:
            packed = b""
        if packed[:1] != b"\n" or len(packed) < 9 or int.from_bytes(packed[1:9]) > MAX_INT64:
            raise invalid("Invalid page token.")
        return cls(packed[9:], int.from_bytes(packed[1:9]))

    @property
    def token(self) -> str:
        return base64.urlsafe_b64encode(b"\n" + self.generation.to_bytes(8) + self.name).decode()


@dataclass(frozen=True, slots=True)
class Selection:
    bucket: str
    prefix: str = ""
    delimiter: str = ""
    start: str = ""
    end: str = ""
    glob: Glob | None = None
    versions: bool = False
    trailing_delimiter: bool = False


@dataclass(slots=True)
class Page:
    items: list[Json] = field(default_factory=list)
    prefixes: list[str] = field(default_factory=list)
    next: Mark | None = None


def list_page(database: Database, selection: Selection, after: Mark, limit: int) -> Page:
    page = Page()
    glob = selection.glob
    deadline = time.monotonic() + _MAX_SCAN_SECONDS
    last = after
    for mark, resource in _entries(database, selection, after):
        if mark <= last:
            continue
        is_full = len(page.items) + len(page.prefixes) >= min(limit, PAGE_SIZE)
        if is_full or (glob and last != after and time.monotonic() > deadline):
            page.next = last
            break
        last = mark
        if glob and not glob.matches(mark.name.decode()):
            continue
        if resource is None:
            page.prefixes.append(mark.name.decode())
        else:
            page.items.append(json.loads(resource))
    return page


def _entries(
    database: Database, selection: Selection, after: Mark
) -> Iterator[tuple[Mark, str | None]]:
    """Objects and prefixes (without a resource) in order. A prefix may come more than once."""
    prefix, delimiter = selection.prefix.encode(), selection.delimiter.encode()
    stem = selection.glob.literal_prefix.encode() if selection.glob else b""
    low: bytes | None = max(prefix, stem, selection.start.encode(), after.name)
    end = selection.end.encode() or _AFTER_ALL_TEXT
    high = min(prefix + _AFTER_ALL_TEXT, stem + _AFTER_ALL_TEXT, end)
    source = (
        "objects WHERE" if selection.versions else "objects INDEXED BY live_objects WHERE live AND"
    )
    query = (
        f"SELECT name, generation, resource FROM {source} bucket = ? AND name >= ? AND name < ? "
        f"ORDER BY name{', generation' if selection.versions else ''}"
    )
    while low is not None:
        rows = database.execute(query, (selection.bucket, low, high))
        low = None
        for name, generation, resource in rows:
            # An object replaced between two pages must not be listed twice.
            mark = Mark(name, generation if selection.versions else 1)
            cut = name.find(delimiter, len(prefix)) if delimiter else -1
            if cut < 0:
                yield mark, resource
                continue
            folder = name[: cut + len(delimiter)]
            yield Mark(folder), None
            if selection.trailing_delimiter and name == folder:
                yield mark, resource
            else:
                low = folder + _AFTER_ALL_TEXT
                break
