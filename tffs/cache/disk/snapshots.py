"""Folders of links to entries, for programs that want a path."""

import hashlib
import json
import os
import weakref
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PosixPath
from typing import Any

from tffs.cache.disk.entries import DATA, Entry, Key
from tffs.cache.disk.holds import hold, is_at
from tffs.cache.disk.layout import Layout


class Snapshot:
    """Safe from eviction, with all that it links to, for as long as this object lives."""

    def __init__(self, layout: Layout, url: str, keys: Iterable[Key]) -> None:
        contents = json.dumps([url, sorted(key.name for key in keys)])
        self.folder = layout.snapshots / hashlib.sha256(contents.encode()).hexdigest()[:32]
        while True:
            self.folder.mkdir(0o700, exist_ok=True)
            with suppress(FileNotFoundError):
                descriptor = os.open(self.folder, os.O_RDONLY)
                self.release = weakref.finalize(self, os.close, descriptor)
                if hold(descriptor, self.folder):
                    return
                self.release()

    def link(self, entry: Entry, path: Path) -> None:
        """Other processes may be making the same link, or reading through it."""
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        try:
            os.link(entry.folder / DATA, path)
        except FileExistsError:
            if not is_at(entry.fileno(), path):  # It is a damaged copy, or was replaced.
                spare = entry.folder / os.urandom(16).hex()
                os.link(entry.folder / DATA, spare)
                spare.replace(path)
                spare.unlink(missing_ok=True)  # A rename onto the same file does nothing.

    def holding(self, path: str) -> Path:
        held = CachedPath(path)
        held._snapshot = self
        return held


class CachedPath(PosixPath):
    """A path that keeps its snapshot alive."""

    _snapshot: Snapshot

    def __reduce__(self) -> tuple[Any, ...]:
        return Path, (str(self),)
