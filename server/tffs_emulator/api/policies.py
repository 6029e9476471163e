"""A bucket's IAM policy. It is checked and stored; `access` decides what the caller may do."""

import re

from tffs_emulator.api.messages import Reply, Request
from tffs_emulator.errors import invalid, quoted, required
from tffs_emulator.store.buckets import POLICY
from tffs_emulator.store.checksums import encode_digest
from tffs_emulator.store.conditions import condition_not_met
from tffs_emulator.values import Json, expect, parse_int

_ROLE = re.compile(r"((projects|organizations)/[^/]+/)?roles/\S+")
_MEMBER = re.compile(r"allUsers|allAuthenticatedUsers|[A-Za-z]+:\S+")
_CONDITIONAL_VERSION = 3
_FIRST_POLICY = {
    "revision": 1,
    "bindings": [
        {
            "role": "roles/storage.legacyBucketOwner",
            "members": ["projectEditor:emulator", "projectOwner:emulator"],
        },
        {"role": "roles/storage.legacyBucketReader", "members": ["projectViewer:emulator"]},
    ],
}


async def get_policy(request: Request) -> Reply:
    return request.reply(_describe(request))


async def set_policy(request: Request) -> Reply:
    given = await request.json()
    if given.get("etag") not in (None, _describe(request)["etag"]):
        raise condition_not_met()
    bindings = map(_checked_binding, expect(given.get("bindings"), list, "bindings") or [])
    kept = [binding for binding in bindings if binding["members"]]
    if _version(kept) > (parse_int(given.get("version"), "version") or 1):
        raise invalid(f"A policy with conditions must have version {_CONDITIONAL_VERSION}.")
    policy = {"revision": _stored(request)["revision"] + 1, "bindings": kept}
    request.store.buckets.amend(request.bucket, {POLICY: policy})
    return request.reply(_describe(request))


async def test_permissions(request: Request) -> Reply:
    asked = request.values("permissions")
    if not asked:
        raise required("permissions")
    request.store.buckets.get(request.bucket)
    reply: Json = {"kind": "storage#testIamPermissionsResponse"}
    if held := [name for name in asked if name in request.controls.access.granted]:
        reply["permissions"] = held
    return request.reply(reply)


def _stored(request: Request) -> Json:
    return dict(request.store.buckets.get(request.bucket).get(POLICY, _FIRST_POLICY))


def _describe(request: Request) -> Json:
    policy = _stored(request)
    return {
        "kind": "storage#policy",
        "resourceId": f"projects/_/buckets/{request.bucket}",
        "version": _version(policy["bindings"]),
        "etag": encode_digest(policy["revision"].to_bytes(6)),
        "bindings": policy["bindings"],
    }


def _version(bindings: list[Json]) -> int:
    return _CONDITIONAL_VERSION if any("condition" in binding for binding in bindings) else 1


def _checked_binding(given: object) -> Json:
    binding = expect(given, dict, "bindings") or {}
    role, members = binding.get("role"), expect(binding.get("members"), list, "members") or []
    for what, pattern, values in (("role", _ROLE, [role]), ("member", _MEMBER, members)):
        for value in values:
            if not isinstance(value, str) or not pattern.fullmatch(value):
                raise invalid(f"Invalid {what} in a policy: {quoted(value)}")
    checked = {"role": role, "members": list(dict.fromkeys(members))}
    if condition := expect(binding.get("condition"), dict, "condition"):
        checked["condition"] = condition
    return checked
