"""The folders of hierarchical buckets. A folder's name ends in a slash."""

import json
from collections.abc import Iterator

from tffs_emulator.errors import ApiError, invalid, quoted
from tffs_emulator.store.conditions import UNCONDITIONAL, Conditions
from tffs_emulator.store.database import BELOW, Database, below
from tffs_emulator.store.rules import check_hierarchical_name, check_object_name
from tffs_emulator.values import Json, now


class Folders:
    def __init__(self, database: Database) -> None:
        self._database = database
        self.renaming: dict[tuple[str, str], str] = {}  # the operation's id, by bucket and folder

    def find(self, bucket: str, name: str) -> Json | None:
        query = "SELECT resource FROM folders WHERE bucket = ? AND name = ?"
        row = self._database.execute(query, (bucket, name.encode())).fetchone()
        return json.loads(row[0]) if row else None

    def get(self, bucket: str, name: str, conditions: Conditions = UNCONDITIONAL) -> Json:
        found = self.find(bucket, name)
        if not found:
            raise ApiError(404, f"The folder does not exist: {bucket}/{name}")
        conditions.check(found)
        return found

    def below(self, bucket: str, prefix: str, start: bytes = b"") -> Iterator[Json]:
        """The folder `prefix` and all inside it, in order, from the name `start` on."""
        query = f"SELECT resource FROM folders WHERE {BELOW} AND name >= ? ORDER BY name"
        rows = self._database.execute(query, (*below(bucket, prefix), start))
        return (json.loads(resource) for (resource,) in rows)

    def create(self, bucket: str, name: str, *, recursive: bool) -> Json:
        self.check_new(bucket, name, needs_parent=not recursive)
        with self._database.transaction():
            self.make_parents(bucket, name)
        return self.get(bucket, name)

    def check_new(self, bucket: str, name: str, *, needs_parent: bool = True) -> None:
        check_object_name(name)
        check_hierarchical_name(name)
        self.require_still(bucket, name)
        if self.find(bucket, name):
            raise ApiError(409, f"The folder already exists: {bucket}/{name}")
        parent = _parent(name[:-1])
        if needs_parent and parent and not self.find(bucket, parent):
            raise ApiError(412, f"The parent folder does not exist: {bucket}/{parent}")

    def make_parents(self, bucket: str, name: str) -> None:
        """Make each folder on the way to `name`, which is among them if it ends in a slash."""
        folder = _parent(name)
        while folder and not self.find(bucket, folder):
            self._insert(bucket, folder, now())
            folder = _parent(folder[:-1])

    def delete_empty(self, bucket: str, name: str) -> None:
        self.require_still(bucket, name)
        within = below(bucket, name)
        execute = self._database.execute
        has_object = execute(f"SELECT 1 FROM objects WHERE {BELOW}", within).fetchone()
        folders = execute(f"SELECT 1 FROM folders WHERE {BELOW} LIMIT 2", within).fetchall()
        if has_object or len(folders) > 1:
            raise ApiError(409, f"The folder is not empty: {bucket}/{name}")
        self.delete_below(bucket, name)

    def delete_below(self, bucket: str, name: str) -> None:
        self._database.execute(f"DELETE FROM folders WHERE {BELOW}", below(bucket, name))

    def check_rename(self, bucket: str, source: str, destination: str) -> None:
        self.require_still(bucket, source)
        self.check_new(bucket, destination)
        if destination.startswith(source):
            raise invalid(f"The folder {quoted(source)} cannot be moved into itself.")

    def rename(self, bucket: str, source: str, destination: str) -> Json:
        """Move a folder and all in it, or nothing. Objects keep their generations."""
        execute = self._database.execute
        with self._database.transaction():
            folders = list(self.below(bucket, source))
            self.delete_below(bucket, source)
            self.make_parents(bucket, destination[:-1])
            for folder in folders:
                name = destination + folder["name"].removeprefix(source)
                check_hierarchical_name(name)
                self._insert(bucket, name, folder["createTime"])
            query = f"SELECT rowid, resource FROM objects WHERE {BELOW}"
            for row, text in execute(query, below(bucket, source)).fetchall():
                resource = json.loads(text)
                name = destination + resource["name"].removeprefix(source)
                check_hierarchical_name(name)
                resource |= {"name": name, "id": f"{bucket}/{name}/{resource['generation']}"}
                update = "UPDATE objects SET name = ?, resource = ? WHERE rowid = ?"
                execute(update, (name.encode(), json.dumps(resource), row))
        return self.get(bucket, destination)

    def require_still(self, bucket: str, name: str) -> None:
        """Refuse a change at or below a folder that is being renamed."""
        for busy_bucket, folder in self.renaming:
            if busy_bucket == bucket and name.startswith(folder):
                raise ApiError(409, f"The folder {bucket}/{folder} is being renamed.")

    def _insert(self, bucket: str, name: str, created: str) -> None:
        resource = {
            "kind": "storage#folder",
            "id": f"{bucket}/{name}",
            "bucket": bucket,
            "name": name,
            "metageneration": "1",
            "createTime": created,
            "updateTime": now(),
        }
        row = (bucket, name.encode(), json.dumps(resource))
        self._database.execute("INSERT INTO folders VALUES (?, ?, ?)", row)


def _parent(name: str) -> str:
    return name[: name.rfind("/") + 1]
