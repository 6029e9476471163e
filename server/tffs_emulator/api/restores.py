"""The JSON API's calls that bring soft-deleted objects back."""

from collections.abc import Callable

from tffs_emulator.api.messages import Reply, Request
from tffs_emulator.api.objects import object_reply, soft_deleted_object
from tffs_emulator.api.operations import run_operation
from tffs_emulator.errors import ApiError, invalid
from tffs_emulator.store.conditions import UNCONDITIONAL, Conditions
from tffs_emulator.store.glob import Glob
from tffs_emulator.store.objects import StoredObject, Target
from tffs_emulator.store.rules import new_object_fields, soft_delete_seconds
from tffs_emulator.values import Json, expect, parse_bool, parse_time

# Each parameter of a bulk restore, with the time that it bounds and whether from below.
_TIME_BOUNDS = {
    "softDeletedAfterTime": ("softDeleteTime", True),
    "softDeletedBeforeTime": ("softDeleteTime", False),
    "createdAfterTime": ("timeCreated", True),
    "createdBeforeTime": ("timeCreated", False),
}


async def restore_object(request: Request) -> Reply:
    _require_policy(request)
    generation = request.number("generation")
    if generation and request.store.objects.find(request.bucket, request.name, generation):
        raise ApiError(412, "That generation is live or noncurrent.", reason="objectNotSoftDeleted")
    deleted = soft_deleted_object(request)
    keep_acl = request.switch("copySourceAcl")
    return object_reply(request, _restore(request, deleted, request.conditions(), keep_acl))


async def restore_objects(request: Request) -> Reply:
    given = await request.json()
    _require_policy(request)
    is_wanted = _selection(given)
    overwrite = parse_bool(given.get("allowOverwrite"), "allowOverwrite")
    keep_acl = parse_bool(given.get("copySourceAcl"), "copySourceAcl")
    objects = request.store.objects
    counts = {"succeededCount": "0", "skippedCount": "0", "failedCount": "0"}

    def work() -> Json:
        # Of a name's generations, the last to be deleted comes back.
        found = filter(is_wanted, objects.soft_deletes.all(request.bucket))
        for name, resource in {resource["name"]: resource for resource in found}.items():
            outcome = "succeededCount"
            try:
                deleted = objects.get_soft_deleted(
                    request.bucket, name, int(resource["generation"])
                )
                _restore(request, deleted, UNCONDITIONAL if overwrite else Conditions(0), keep_acl)
            except ApiError as error:
                outcome = "skippedCount" if error.status == 412 else "failedCount"
            counts[outcome] = str(int(counts[outcome]) + 1)
        return counts

    return run_operation(request, "bulk-restore", work, {"allowOverwrite": overwrite})


def _require_policy(request: Request) -> None:
    if not soft_delete_seconds(request.store.buckets.get(request.bucket)):
        raise invalid("The bucket has no soft delete policy.", reason="SoftDeletePolicyRequired")


def _restore(
    request: Request, deleted: StoredObject, conditions: Conditions, keep_acl: bool
) -> StoredObject:
    fields = new_object_fields(deleted.resource)
    if not keep_acl:
        fields.pop("acl", None)
    target = Target(request.bucket, deleted.resource["name"], fields, conditions)
    return request.store.objects.copy(deleted, target)


def _selection(given: Json) -> Callable[[Json], bool]:
    patterns = expect(given.get("matchGlobs"), list, "matchGlobs") or []
    globs = [Glob(expect(pattern, str, "matchGlobs") or "") for pattern in patterns]
    bounds = [
        (field, is_lower, parse_time(given[key], key))
        for key, (field, is_lower) in _TIME_BOUNDS.items()
        if expect(given.get(key), str, key)
    ]

    def is_wanted(resource: Json) -> bool:
        return (not globs or any(glob.matches(resource["name"]) for glob in globs)) and all(
            (parse_time(resource[field], field) >= bound) == is_lower
            for field, is_lower, bound in bounds
        )

    return is_wanted
