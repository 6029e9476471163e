"""Buckets, objects and upload sessions, with GCS's rules and no knowledge of HTTP.

Everything here runs on the event loop's thread and never awaits, which is what makes a
precondition and its write atomic.
"""

import shutil
import tempfile
from pathlib import Path

from cachetools import LRUCache

from tffs_emulator.controls import Controls
from tffs_emulator.startup import Startup
from tffs_emulator.store.buckets import Buckets
from tffs_emulator.store.database import TABLES_WITH_CONTENT, Database
from tffs_emulator.store.folders import Folders
from tffs_emulator.store.objects import Objects
from tffs_emulator.store.sessions import Sessions
from tffs_emulator.values import Json


class Store:
    """The data under the root, or in a temporary folder that `close` removes."""

    def __init__(self, startup: Startup, controls: Controls) -> None:
        self._is_durable = startup.root is not None
        self._folder = startup.root or Path(
            tempfile.mkdtemp(prefix="tffs-emulator-", dir=startup.temporary_folder)
        )
        self.database = Database(self._folder, durable=self._is_durable)
        self.blobs = self.database.blobs
        self.buckets = Buckets(self.database, controls)
        self.folders = Folders(self.database)
        self.objects = Objects(self.database, self.buckets, self.folders, controls)
        self.operations: LRUCache[tuple[str, str], Json] = LRUCache(10_000)  # by bucket and id
        self.sessions = Sessions(self.database)

    def clear(self) -> None:
        with self.database.transaction():
            for table in TABLES_WITH_CONTENT:
                self.database.delete_rows(table, "1")
            self.database.execute("DELETE FROM seeds")
            self.database.execute("DELETE FROM folders")
            self.buckets.clear()

    def close(self) -> None:
        self.database.close()
        if not self._is_durable:
            shutil.rmtree(self._folder, ignore_errors=True)
