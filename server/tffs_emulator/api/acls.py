"""ACLs in requests: the routes of their own, and the fields and parameters of other calls."""

from tffs_emulator.api.messages import Reply, Request
from tffs_emulator.errors import ApiError, invalid, quoted
from tffs_emulator.store.acls import (
    BUCKET_ROLES,
    OBJECT_ROLES,
    checked_acl,
    described_acl,
    predefined_acl,
)
from tffs_emulator.store.rules import bucket_fields, has_uniform_access
from tffs_emulator.values import Json, expect, merge_patch


def object_acl(request: Request, given: Json, predefined: str | None) -> Json:
    """The `acl` field that a write asks for, if any."""
    asked = _asked_for(given, "acl", predefined, OBJECT_ROLES)
    if asked.get("acl"):
        _require_fine_grained(request.store.buckets.get(request.bucket))
    return asked


def header_acl(request: Request, canned: str) -> Json:
    """As `object_acl`, for the XML API, which spells publicRead as public-read."""
    first, *others = canned.split("-")
    return object_acl(request, {}, first + "".join(map(str.capitalize, others)))


def bucket_acls(request: Request, given: Json, old: Json) -> Json:
    """The ACL fields that the creation or update of a bucket asks for, if any."""
    query = request.query
    asked = _asked_for(given, "acl", query.get("predefinedAcl"), BUCKET_ROLES) | _asked_for(
        given, "defaultObjectAcl", query.get("predefinedDefaultObjectAcl"), OBJECT_ROLES
    )
    if any(asked.values()):
        _require_fine_grained(bucket_fields(merge_patch(old, given)))
    return asked


async def list_entries(request: Request) -> Reply:
    acl = _Acl(request)
    kind = "bucket" if acl.roles == BUCKET_ROLES else "object"
    return request.reply({"kind": f"storage#{kind}AccessControls", "items": acl.entries()})


async def get_entry(request: Request) -> Reply:
    return request.reply(_Acl(request).entry(request.item))


async def put_entry(request: Request) -> Reply:
    given = await request.json()
    acl = _Acl(request)
    if request.item:
        # Google's Go client grants a role to a new entity with PUT, so only PATCH needs an old one.
        old = acl.entry(request.item) if request.method == "PATCH" else {}
        given = old | given | {"entity": request.item}
    acl.save([*acl.entries(), given])
    return request.reply(acl.entry(given["entity"]))


async def delete_entry(request: Request) -> Reply:
    acl = _Acl(request)
    doomed = acl.entry(request.item)
    acl.save([entry for entry in acl.entries() if entry != doomed])
    return Reply(204)


class _Acl:
    """The list that a request's path names."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._resource = request.store.buckets.get(request.bucket)
        _require_fine_grained(self._resource)
        if request.name:
            generation = request.number("generation")
            self._object = request.store.objects.get(request.bucket, request.name, generation)
            self._resource = self._object.resource
        request.conditions().check(self._resource)
        self._field = request.collection
        self.roles = OBJECT_ROLES if request.name or self._field != "acl" else BUCKET_ROLES

    def entries(self) -> list[Json]:
        return described_acl(self._resource, self._field)

    def entry(self, entity: str) -> Json:
        for entry in self.entries():
            if entry["entity"] == entity:
                return entry
        raise ApiError(404, f"The ACL has no entry for {quoted(entity)}.")

    def save(self, entries: list[Json]) -> None:
        request, store = self._request, self._request.store
        change = {self._field: checked_acl(list(entries), self.roles)}
        if request.name:
            self._resource = store.objects.update(self._object, change, merge=True).resource
        else:
            self._resource = store.buckets.amend(request.bucket, change)


def _asked_for(given: Json, field: str, predefined: str | None, roles: tuple[str, ...]) -> Json:
    if predefined:
        return {field: predefined_acl(predefined, roles)}
    entries = expect(given.get(field), list, field)
    return {} if entries is None else {field: checked_acl(entries, roles)}


def _require_fine_grained(bucket: Json) -> None:
    if has_uniform_access(bucket):
        raise invalid("ACLs cannot be used while uniform bucket-level access is enabled.")
