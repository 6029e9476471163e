"""The store as `Emulator`'s own methods reach it, without HTTP."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from tffs_emulator.api.buckets import describe_bucket
from tffs_emulator.api.messages import OCTETS
from tffs_emulator.api.objects import describe_object
from tffs_emulator.controls import Controls
from tffs_emulator.store import Store, rules, seeds
from tffs_emulator.store.acls import BUCKET_ROLES, OBJECT_ROLES, checked_acl
from tffs_emulator.store.objects import StoredObject, Target
from tffs_emulator.values import Json, expect, parse_json


@dataclass(frozen=True, slots=True)
class DirectAccess:
    store: Store
    controls: Controls
    origin: str

    def steer(self, function: Callable[[Controls], object]) -> object:
        return function(self.controls)

    def create_bucket(self, resource: Json) -> Json:
        given = _checked(resource, {"name", "location", *rules.BUCKET_FIELDS})
        given |= _acl(given, "acl", BUCKET_ROLES) | _acl(given, "defaultObjectAcl", OBJECT_ROLES)
        return describe_bucket(self.store.buckets.create(given), self.origin)

    def put(self, bucket: str, name: str, data: bytes, resource: Json) -> Json:
        given = _checked(resource, {"storageClass", "kmsKeyName", *rules.OBJECT_FIELDS})
        given |= _acl(given, "acl", OBJECT_ROLES)
        target = Target(bucket, name, rules.new_object_fields({"contentType": OCTETS} | given))
        stored = seeds.put(self.store, target, [data], md5=self.controls.md5)
        return self._describe(stored)

    def get(self, bucket: str, name: str) -> bytes | None:
        stored = self.store.objects.find(bucket, name)
        return b"".join(self.store.blobs.chunks(stored.content, 0, stored.size)) if stored else None

    def stat(self, bucket: str, name: str) -> Json | None:
        stored = self.store.objects.find(bucket, name)
        return self._describe(stored) if stored else None

    def names(self, bucket: str) -> list[str]:
        self.store.buckets.get(bucket)
        return self.store.objects.live_names(bucket)

    def folders(self, bucket: str) -> list[str]:
        self.store.buckets.get(bucket)
        return [folder["name"] for folder in self.store.folders.below(bucket, "")]

    def cool(self, bucket: str, name: str, storage_class: str) -> Json:
        objects = self.store.objects
        return self._describe(objects.cool(objects.get(bucket, name), storage_class))

    def _describe(self, stored: StoredObject) -> Json:
        bucket = self.store.buckets.get(stored.resource["bucket"])
        return describe_object(stored.resource, bucket, self.origin)


def _acl(given: Json, field: str, roles: tuple[str, ...]) -> Json:
    entries = expect(given.get(field), list, field)
    return {field: checked_acl(entries, roles)} if entries else {}


def _checked(resource: Json, writable: set[str]) -> Json:
    """`resource` as HTTP would have checked it, except that a misspelt field is an error."""
    if unknown := resource.keys() - writable:
        raise ValueError(
            f"unknown field {min(unknown)!r}; choose from {', '.join(sorted(writable))}"
        )
    return parse_json(json.dumps(resource).encode())
