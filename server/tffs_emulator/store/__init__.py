"""Buckets, objects and upload sessions, with GCS's rules and no knowledge of HTTP.

Everything here runs on the event loop's thread and never awaits, which is what makes a
precondition and its write atomic.
"""

import shutil
import tempfile
from pathlib import Path

from tffs_emulator.controls import Controls
from tffs_emulator.store.buckets import Buckets
from tffs_emulator.store.database import Database
from tffs_emulator.store.objects import Objects
from tffs_emulator.store.sessions import Sessions


class Store:
    """The data under `root`, or in a temporary folder that `close` removes."""

    def __init__(self, root: Path | None, controls: Controls) -> None:
        self._scratch = None if root else Path(tempfile.mkdtemp(prefix="tffs-emulator-"))
        folder = root or self._scratch
        assert folder is not None
        self.database = Database(folder, durable=root is not None)
        self.blobs = self.database.blobs
        self.buckets = Buckets(self.database, controls)
        self.objects = Objects(self.database, self.buckets, controls)
        self.sessions = Sessions(self.database)

    def clear(self) -> None:
        with self.database.transaction():
            for table in ("objects", "sessions"):
                self.database.delete_rows(table, "1")
            self.database.execute("DELETE FROM seeds")
            self.buckets.clear()

    def close(self) -> None:
        self.database.close()
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)
