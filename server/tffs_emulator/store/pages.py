"""Pages of object listings, each found by index seeks."""

import base64
import heapq
import json
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from tffs_emulator.errors import invalid
from tffs_emulator.store.database import AFTER_ALL_TEXT, BELOW, Database
from tffs_emulator.store.glob import Glob
from tffs_emulator.values import MAX_INT64, Json

PAGE_SIZE = 1000
# A glob that matches little gives a short page, so that it cannot hold up other clients.
_MAX_SCAN_SECONDS = 0.25
_FOLDER_QUERY = f"SELECT name, 1, resource FROM folders WHERE {BELOW} ORDER BY name"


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
    soft_deleted: bool = False
    folders: bool = False  # empty folders are prefixes too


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
    entries = _entries(database, selection, after, _object_query(selection))
    if selection.folders:
        folders = _entries(database, selection, after, _FOLDER_QUERY)
        prefixes = (entry for entry in folders if entry[1] is None)
        entries = heapq.merge(entries, prefixes, key=lambda entry: entry[0])
    for mark, resource in entries:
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


def _object_query(selection: Selection) -> str:
    if selection.soft_deleted:
        source = f"soft_deleted WHERE expires > {time.time()} AND"
    elif selection.versions:
        source = "objects WHERE"
    else:
        # With generation 1, an object replaced between two pages is not listed twice.
        source = "objects INDEXED BY live_objects WHERE live AND"
        return f"SELECT name, 1, resource FROM {source} {BELOW} ORDER BY name"
    return f"SELECT name, generation, resource FROM {source} {BELOW} ORDER BY name, generation"


def _entries(
    database: Database, selection: Selection, after: Mark, query: str
) -> Iterator[tuple[Mark, str | None]]:
    """Objects and prefixes (without a resource) in order. A prefix may come more than once."""
    prefix, delimiter = selection.prefix.encode(), selection.delimiter.encode()
    stem = selection.glob.literal_prefix.encode() if selection.glob else b""
    low: bytes | None = max(prefix, stem, selection.start.encode(), after.name)
    end = selection.end.encode() or AFTER_ALL_TEXT
    high = min(prefix + AFTER_ALL_TEXT, stem + AFTER_ALL_TEXT, end)
    while low is not None:
        rows = database.execute(query, (selection.bucket, low, high))
        low = None
        for name, generation, resource in rows:
            mark = Mark(name, generation)
            cut = name.find(delimiter, len(prefix)) if delimiter else -1
            if cut < 0:
                yield mark, resource
                continue
            folder = name[: cut + len(delimiter)]
            yield Mark(folder), None
            if selection.trailing_delimiter and name == folder:
                yield mark, resource
            else:
                low = folder + AFTER_ALL_TEXT
                break
