"""Buckets. There are few and every call reads one, so they are also kept in memory."""

import json

from tffs_emulator.controls import Controls
from tffs_emulator.errors import ApiError, invalid, required
from tffs_emulator.store import rules
from tffs_emulator.store.checksums import encode_digest
from tffs_emulator.store.conditions import Conditions
from tffs_emulator.store.database import Database
from tffs_emulator.values import Json, expect, merge_patch, now

# Kept in a bucket's resource, but served by routes of their own.
POLICY = "iamPolicy"
NOTIFICATIONS = "notificationConfigs"

_DEFAULTS = {
    "storageClass": "STANDARD",
    "softDeletePolicy": {"retentionDurationSeconds": str(7 * 24 * 3600)},
}
_FIXED_AT_CREATION = ("hierarchicalNamespace", "customPlacementConfig")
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
        rules.check_bucket_name(name)
        fields = _settled(rules.bucket_fields(given), {})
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
            "locationType": _location_type(location, fields),
            "timeCreated": now(),
        }
        return self._save(fixed | fields, metageneration=1)

    def update(self, name: str, given: Json, conditions: Conditions, *, merge: bool) -> Json:
        old = self.get(name)
        kept = {key: old[key] for key in _FIXED_AT_CREATION if key in old}
        fields = rules.bucket_fields(merge_patch(old, given) if merge else kept | given)
        for kind in (rules.is_hierarchical, rules.is_zonal):
            if kind(fields) != kind(old):
                raise invalid("A bucket is made hierarchical or zonal only when it is created.")
        fields = _settled(fields, old)
        conditions.check(old)
        fixed = {key: value for key, value in old.items() if key not in rules.BUCKET_FIELDS}
        return self._save(fixed | fields, int(old["metageneration"]) + 1)

    def lock_retention_policy(self, name: str, conditions: Conditions) -> Json:
        old = self.get(name)
        conditions.check(old)
        if "retentionPolicy" not in old:
            raise invalid("The bucket has no retention policy to lock.")
        return self.amend(name, {"retentionPolicy": old["retentionPolicy"] | {"isLocked": True}})

    def amend(self, name: str, checked_fields: Json) -> Json:
        old = self.get(name)
        return self._save(old | checked_fields, int(old["metageneration"]) + 1)

    def delete(self, name: str, conditions: Conditions) -> None:
        conditions.check(self.get(name))
        if self._database.execute("SELECT 1 FROM objects WHERE bucket = ?", (name,)).fetchone():
            raise ApiError(
                409, "The bucket you tried to delete is not empty.", code="BucketNotEmpty"
            )
        with self._database.transaction():
            self._database.delete_rows("soft_deleted", "bucket = ?", name)
            self._database.execute("DELETE FROM folders WHERE bucket = ?", (name,))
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


def _location_type(location: str, fields: Json) -> str:
    if rules.is_zonal(fields):
        return "zone"
    return "multi-region" if location.upper() in _MULTI_REGIONS else "region"


def _settled(fields: Json, old: Json) -> Json:
    """`fields` with the parts of its retention policy that the server sets."""
    rules.check_periods(fields, old)
    before = old.get("retentionPolicy", {})
    period = fields.get("retentionPolicy", {}).get("retentionPeriod", "0")
    if before.get("isLocked") and int(period) < int(before["retentionPeriod"]):
        raise ApiError(403, "A locked retention policy cannot be shortened or removed.")
    if period == "0":
        return {key: value for key, value in fields.items() if key != "retentionPolicy"}
    if period == before.get("retentionPeriod") and "effectiveTime" in before:
        return fields | {"retentionPolicy": before}
    return fields | {
        "retentionPolicy": before | {"retentionPeriod": period, "effectiveTime": now()}
    }
