"""Objects and their generations."""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from cachetools import TTLCache

from tffs_emulator.controls import Controls
from tffs_emulator.errors import ApiError, invalid
from tffs_emulator.store import rules
from tffs_emulator.store.blobs import Content, Data, parse_content
from tffs_emulator.store.buckets import Buckets
from tffs_emulator.store.checksums import combine_crcs, decode_crc, encode_crc, encode_digest
from tffs_emulator.store.conditions import UNCONDITIONAL, Conditions
from tffs_emulator.store.database import Database
from tffs_emulator.values import Json, merge_patch, now, parse_time

_MAX_COMPONENT_COUNT = 2**31 - 1
_ONE_ROW = "bucket = ? AND name = ? AND generation = ?"

_Mutation = Literal["write", "update"]


@dataclass(frozen=True, slots=True)
class StoredObject:
    resource: Json
    content: Content

    @property
    def key(self) -> tuple[str, bytes, int]:
        resource = self.resource
        return resource["bucket"], resource["name"].encode(), int(resource["generation"])

    @property
    def size(self) -> int:
        return int(self.resource["size"])

    @property
    def data(self) -> Data:
        return Data(self.content, decode_crc(self.resource["crc32c"]), self.resource.get("md5Hash"))


@dataclass(frozen=True, slots=True)
class Target:
    """Where a write goes, and with which checked fields."""

    bucket: str
    name: str
    fields: Json
    conditions: Conditions = UNCONDITIONAL


class Objects:
    def __init__(self, database: Database, buckets: Buckets, controls: Controls) -> None:
        self._database = database
        self._buckets = buckets
        self._controls = controls
        (newest,) = database.execute("SELECT max(generation) FROM objects").fetchone()
        self._generation: int = newest or 0
        self._recent: TTLCache[tuple[_Mutation, str, str], bool] = TTLCache(1 << 20, ttl=1.0)

    def find(self, bucket: str, name: str, generation: int | None = None) -> StoredObject | None:
        select = "SELECT resource, content FROM objects"
        if generation is None:
            query = f"{select} INDEXED BY live_objects WHERE bucket = ? AND name = ? AND live"
            rows = self._database.execute(query, (bucket, name.encode()))
        else:
            query = f"{select} WHERE {_ONE_ROW}"
            rows = self._database.execute(query, (bucket, name.encode(), generation))
        row = rows.fetchone()
        return StoredObject(json.loads(row[0]), parse_content(row[1])) if row else None

    def get(
        self,
        bucket: str,
        name: str,
        generation: int | None = None,
        conditions: Conditions = UNCONDITIONAL,
    ) -> StoredObject:
        self._buckets.get(bucket)
        # Clients that keep a generation in an integer send 0 for "whichever is live".
        found = self.find(bucket, name, generation or None)
        if not found:
            raise ApiError(404, f"No such object: {bucket}/{name}")
        conditions.check(found.resource)
        return found

    def live_names(self, bucket: str) -> list[str]:
        query = "SELECT name FROM objects WHERE bucket = ? AND live ORDER BY name"
        return [name.decode() for (name,) in self._database.execute(query, (bucket,))]

    def check_target(self, target: Target) -> StoredObject | None:
        """Refuse a write that would fail now; otherwise return what it would replace."""
        self._buckets.get(target.bucket)
        rules.check_object_name(target.name)
        live = self.find(target.bucket, target.name)
        target.conditions.check(live.resource if live else None)
        return live

    def write(
        self,
        target: Target,
        data: Data,
        *,
        components: int | None = None,
        consumed: Sequence[StoredObject] = (),
        limited: bool = True,
    ) -> StoredObject:
        """Publish a new generation, and remove the `consumed` ones without a trace."""
        live = self._admit(target, data.size, consumed, limited=limited)
        return self._publish(target, data, components, consumed, live)

    def copy(self, source: StoredObject, target: Target, *, consume: bool = False) -> StoredObject:
        components = source.resource.get("componentCount")
        consumed = [source] if consume else []
        return self.write(target, source.data, components=components, consumed=consumed)

    def compose(
        self, sources: Sequence[StoredObject], target: Target, *, consume: bool
    ) -> StoredObject:
        classes = {source.resource["storageClass"] for source in sources}
        if len(classes) > 1:
            raise invalid("All source objects of a compose must have the same storage class.")
        fields = target.fields | {"storageClass": classes.pop()}
        target = Target(target.bucket, target.name, fields, target.conditions)
        consumed = sources if consume else ()
        # Joining can grow a file, so whatever may refuse the call comes first.
        live = self._admit(target, sum(source.size for source in sources), consumed)
        crc = components = 0
        for source in sources:
            crc = combine_crcs(crc, source.data.crc, source.size)
            components += source.resource.get("componentCount", 1)
        with self._database.blobs.joined([source.content for source in sources]) as content:
            components = min(components, _MAX_COMPONENT_COUNT)
            return self._publish(target, Data(content, crc), components, consumed, live)

    def update(self, stored: StoredObject, given: Json, *, merge: bool) -> StoredObject:
        old = stored.resource
        fields = rules.object_fields(merge_patch(old, given) if merge else given)
        self._limit_rate("update", old["bucket"], old["name"])
        resource = {key: value for key, value in old.items() if key not in rules.OBJECT_FIELDS}
        metageneration = int(old["metageneration"]) + 1
        resource |= fields | {
            "metageneration": str(metageneration),
            "etag": _etag(int(old["generation"]), metageneration),
            "updated": now(),
        }
        query = f"UPDATE objects SET resource = ? WHERE {_ONE_ROW}"
        self._database.execute(query, (json.dumps(resource), *stored.key))
        return StoredObject(resource, stored.content)

    def delete(self, stored: StoredObject, *, keep_version: bool) -> None:
        bucket = self._buckets.get(stored.resource["bucket"])
        _require_deletable(stored.resource, bucket)
        with self._database.transaction():
            if keep_version:
                self._retire(stored, bucket)
            else:
                self._soft_delete(stored, bucket)

    def _admit(
        self, target: Target, size: int, consumed: Sequence[StoredObject], *, limited: bool = True
    ) -> StoredObject | None:
        """Refuse a write, or count it against the rate limit and return what it replaces."""
        live = self.check_target(target)
        rules.check_object_size(size)
        for doomed in filter(None, (live, *consumed)):
            _require_deletable(doomed.resource, self._buckets.get(target.bucket))
        if limited:
            self._limit_rate("write", target.bucket, target.name)
        return live

    def _publish(
        self,
        target: Target,
        data: Data,
        components: int | None,
        consumed: Sequence[StoredObject],
        live: StoredObject | None,
    ) -> StoredObject:
        bucket = self._buckets.get(target.bucket)
        stored = StoredObject(self._describe(target, data, bucket, components), data.content)
        with self._database.transaction():
            for source in consumed:
                self._database.delete_rows("objects", _ONE_ROW, *source.key)
            if live and all(source.key != live.key for source in consumed):
                self._retire(live, bucket)
            row = (*stored.key, True, json.dumps(stored.resource))
            self._database.insert_row("objects", row, stored.content)
        return stored

    def _retire(self, live: StoredObject, bucket: Json) -> None:
        if bucket.get("versioning", {}).get("enabled"):
            resource = json.dumps(live.resource | {"timeDeleted": now()})
            query = f"UPDATE objects SET live = 0, resource = ? WHERE {_ONE_ROW}"
            self._database.execute(query, (resource, *live.key))
        else:
            self._soft_delete(live, bucket)

    def _soft_delete(self, stored: StoredObject, bucket: Json) -> None:
        self._database.delete_rows("objects", _ONE_ROW, *stored.key)
        if int(bucket["softDeletePolicy"]["retentionDurationSeconds"]):
            self._controls.soft_deleted_bytes += stored.size

    def _limit_rate(self, mutation: _Mutation, bucket: str, name: str) -> None:
        if not self._controls.strict_limits:
            return
        if (mutation, bucket, name) in self._recent:
            raise ApiError(
                429,
                f"The object {bucket}/{name} exceeded the rate limit for object mutation "
                "operations (create, update, and delete). Please reduce your request rate.",
            )
        self._recent[mutation, bucket, name] = True

    def _describe(self, target: Target, data: Data, bucket: Json, components: int | None) -> Json:
        generation = self._generation = max(time.time_ns() // 1000, self._generation + 1)
        times = ("timeCreated", "updated", "timeStorageClassUpdated", "timeFinalized")
        where_they_apply = {
            "md5Hash": data.md5,
            "componentCount": components,
            "eventBasedHold": bucket.get("defaultEventBasedHold"),
        }
        return {
            "kind": "storage#object",
            "id": f"{target.bucket}/{target.name}/{generation}",
            "name": target.name,
            "bucket": target.bucket,
            "generation": str(generation),
            "metageneration": "1",
            "storageClass": bucket["storageClass"],
            "size": str(data.size),
            "crc32c": encode_crc(data.crc),
            "etag": _etag(generation, 1),
            **dict.fromkeys(times, now()),
            **{key: value for key, value in where_they_apply.items() if value},
            **target.fields,
        }


def _etag(generation: int, metageneration: int) -> str:
    return encode_digest(generation.to_bytes(8) + metageneration.to_bytes(4))


def _require_deletable(resource: Json, bucket: Json) -> None:
    label = f"Object '{resource['bucket']}/{resource['name']}'"
    if resource.get("temporaryHold") or resource.get("eventBasedHold"):
        raise ApiError(
            403,
            f"{label} is under an active hold and cannot be deleted or overwritten.",
            reason="objectUnderActiveHold",
        )
    period = int(bucket.get("retentionPolicy", {}).get("retentionPeriod", 0))
    until = resource.get("retention", {}).get("retainUntilTime")
    if (period and _age(resource["timeCreated"]) < period) or (until and _age(until) < 0):
        raise ApiError(
            403,
            f"{label} is subject to retention and cannot be deleted or overwritten yet.",
            reason="retentionPolicyNotMet",
        )


def _age(moment: str) -> float:
    return (datetime.now(UTC) - parse_time(moment, "time")).total_seconds()
