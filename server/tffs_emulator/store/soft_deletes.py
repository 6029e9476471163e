"""Generations that were removed for good, and can still be restored."""

import json
import secrets
from datetime import UTC, datetime, timedelta

from tffs_emulator.store.blobs import Content, parse_content
from tffs_emulator.store.database import Database
from tffs_emulator.store.rules import is_hierarchical, soft_delete_seconds
from tffs_emulator.values import Json, format_time

# Soft delete is on by default, so without a bound every overwrite would keep its disk for a week.
CAPACITY = 1 << 30
_LEAST_WEIGHT = 16 << 10  # so that empty objects cannot pile up either
_ONE_ROW = "bucket = ? AND name = ? AND generation = ?"


class SoftDeletes:
    def __init__(self, database: Database) -> None:
        self._database = database

    def keep(self, resource: Json, content: Content, bucket: Json) -> None:
        """Add a generation, inside a transaction. The oldest make room for it."""
        deleted = datetime.now(UTC)
        expires = deleted + timedelta(seconds=soft_delete_seconds(bucket))
        resource = resource | {
            "softDeleteTime": format_time(deleted),
            "hardDeleteTime": format_time(expires),
        }
        if is_hierarchical(bucket):
            resource["restoreToken"] = secrets.token_hex(16)
        # A row's position is the weight of all that came before it.
        query = "SELECT position + weight FROM soft_deleted ORDER BY position DESC LIMIT 1"
        (position,) = self._database.execute(query).fetchone() or (0,)
        weight = max(int(resource["size"]), _LEAST_WEIGHT)
        self._database.delete_rows("soft_deleted", "position < ?", position + weight - CAPACITY)
        key = (resource["bucket"], resource["name"].encode(), int(resource["generation"]))
        row = (position, weight, *key, expires.timestamp(), json.dumps(resource))
        self._database.insert_row("soft_deleted", row, content)

    def find(self, bucket: str, name: str, generation: int) -> tuple[Json, Content] | None:
        query = f"SELECT resource, content FROM soft_deleted WHERE {_ONE_ROW} AND expires > ?"
        values = (bucket, name.encode(), generation, datetime.now(UTC).timestamp())
        row = self._database.execute(query, values).fetchone()
        return (json.loads(row[0]), parse_content(row[1])) if row else None

    def all(self, bucket: str) -> list[Json]:
        """A bucket's restorable generations, in the order of their deletion."""
        query = (
            "SELECT resource FROM soft_deleted WHERE bucket = ? AND expires > ? ORDER BY position"
        )
        rows = self._database.execute(query, (bucket, datetime.now(UTC).timestamp()))
        return [json.loads(resource) for (resource,) in rows]
