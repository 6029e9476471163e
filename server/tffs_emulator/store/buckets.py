"""Buckets. There are few and every call reads one, so they are also kept in memory."""

import json

from tffs_emulator.controls import Controls
from tffs_emulator.errors import ApiError, required
from tffs_emulator.store.checksums import encode_digest
from tffs_emulator.store.conditions import Conditions
from tffs_emulator.store.database import Database
from tffs_emulator.store.rules import BUCKET_FIELDS, bucket_fields, check_bucket_name
from tffs_emulator.values import Json, expect, merge_patch, now

_DEFAULTS = {
    "storageClass": "STANDARD",
    "softDeletePolicy": {"retentionDurationSeconds": str(7 * 24 * 3600)},
}
_MULTI_REGIONS = ("US", "EU", "ASIA")


class Buckets:
    def __init__(self, database: Database, controls: Controls) -> None:
        self._database = database
        self._controls = controls
        rows = database.execute("SELECT name, resource FROM buckets")
        self._resources: dict[str, Json] = {name: json.loads(text) for name, text in rows}

    def find(self, name: str) -> Json | None:
        return self._resources.get(name)

    def get(self, name: str) -> Json:
        if resource := self.find(name):
            return resource
        raise ApiError(404, "The specified bucket does not exist.", code="NoSuchBucket")

    def names(self) -> list[str]:
        return sorted(self._resources)

    def create(self, given: Json) -> Json:
        name = expect(given.get("name"), str, "name")
        if not name:
            raise required("name")
        check_bucket_name(name)
        fields = bucket_fields(given)
        location = expect(given.get("location"), str, "location") or self._controls.location
        if name in self._resources:
            raise ApiError(
                409,
                "Your previous request to create the named bucket succeeded and you already "
                "own it.",
                code="BucketAlreadyOwnedByYou",
            )
        fixed = {
            "kind": "storage#bucket",
            "id": name,
            "name": name,
            "projectNumber": "0",
            "location": location.upper(),
            "locationType": "multi-region" if location.upper() in _MULTI_REGIONS else "region",
            "timeCreated": now(),
        }
        return self._save(fixed | fields, metageneration=1)

    def update(self, name: str, given: Json, conditions: Conditions, *, merge: bool) -> Json:
        old = self.get(name)
        fields = bucket_fields(merge_patch(old, given) if merge else given)
        conditions.check(old)
        fixed = {key: value for key, value in old.items() if key not in BUCKET_FIELDS}
        return self._save(fixed | fields, int(old["metageneration"]) + 1)

    def delete(self, name: str, conditions: Conditions) -> None:
        conditions.check(self.get(name))
        if self._database.execute("SELECT 1 FROM objects WHERE bucket = ?", (name,)).fetchone():
            raise ApiError(
                409, "The bucket you tried to delete is not empty.", code="BucketNotEmpty"
            )
        self._database.execute("DELETE FROM buckets WHERE name = ?", (name,))
        del self._resources[name]

    def clear(self) -> None:
        self._database.execute("DELETE FROM buckets")
        self._resources.clear()

    def _save(self, resource: Json, metageneration: int) -> Json:
        name = resource["name"]
        resource = _DEFAULTS | resource
        resource["metageneration"] = str(metageneration)
        resource["etag"] = encode_digest(metageneration.to_bytes(6))
        resource["updated"] = now()
        self._database.execute("REPLACE INTO buckets VALUES (?, ?)", (name, json.dumps(resource)))
        self._resources[name] = resource
        return resource
