"""Access control lists. They are checked and stored, and grant nothing."""

import re

from tffs_emulator.errors import invalid, quoted
from tffs_emulator.values import Json, expect

OWNER = "project-owners-0"
BUCKET_ROLES = ("OWNER", "WRITER", "READER")
OBJECT_ROLES = ("OWNER", "READER")

_MAX_ENTRIES = 100
_ENTITY = re.compile(
    r"allUsers|allAuthenticatedUsers|(user|group|domain)-\S+|project-(owners|editors|viewers)-\S+"
)
# What each predefined ACL grants beside the owner's role.
_PREDEFINED = {
    "private": {},
    "projectPrivate": {"project-editors-0": "OWNER", "project-viewers-0": "READER"},
    "publicRead": {"allUsers": "READER"},
    "authenticatedRead": {"allAuthenticatedUsers": "READER"},
}
_PREDEFINED_BY_ROLES: dict[tuple[str, ...], dict[str, dict[str, str]]] = {
    BUCKET_ROLES: _PREDEFINED | {"publicReadWrite": {"allUsers": "WRITER"}},
    # The project's owners own every bucket and every object, so these two add nobody.
    OBJECT_ROLES: _PREDEFINED | {"bucketOwnerRead": {}, "bucketOwnerFullControl": {}},
}


def predefined_acl(name: str, roles: tuple[str, ...]) -> list[Json]:
    choices = _PREDEFINED_BY_ROLES[roles]
    if name not in choices:
        raise invalid(f"Invalid predefined ACL {quoted(name)}; there are {', '.join(choices)}.")
    grants = {OWNER: "OWNER"} | choices[name]
    return [{"entity": entity, "role": role} for entity, role in grants.items()]


def checked_acl(entries: list[object], roles: tuple[str, ...]) -> list[Json]:
    """The entries as they are stored: one for each entity, with its last role."""
    grants = {}
    for given in entries:
        entry = expect(given, dict, "an ACL entry") or {}
        entity, role = entry.get("entity"), entry.get("role")
        if not isinstance(entity, str) or not _ENTITY.fullmatch(entity):
            raise invalid(f"Invalid entity in an ACL: {quoted(entity)}")
        if role not in roles:
            raise invalid(f"Invalid role {quoted(role)} in an ACL; there are {', '.join(roles)}.")
        grants[entity] = role
    if len(grants) > _MAX_ENTRIES:
        raise invalid(f"An ACL can have {_MAX_ENTRIES} entries at most.")
    return [{"entity": entity, "role": role} for entity, role in grants.items()]


def described_acl(resource: Json, field: str) -> list[Json]:
    """An object's or a bucket's ACL, as the JSON API shows it."""
    is_object = "generation" in resource
    if is_object:
        place = {key: resource[key] for key in ("bucket", "generation")}
        place["object"] = resource["name"]
    else:
        place = {"bucket": resource["name"]} if field == "acl" else {}
    kind = "object" if is_object or field == "defaultObjectAcl" else "bucket"
    common = {"kind": f"storage#{kind}AccessControl", "etag": resource["etag"], **place}
    entries = resource.get(field, predefined_acl("projectPrivate", OBJECT_ROLES))
    # Folders of format version 1 hold whatever a client sent.
    return [
        common | entry | _parts_of(entry["entity"])
        for entry in entries
        if isinstance(entry, dict) and isinstance(entry.get("entity"), str)
    ]


def _parts_of(entity: str) -> Json:
    kind, _, who = entity.partition("-")
    if kind == "project":
        team, _, number = who.partition("-")
        return {"projectTeam": {"projectNumber": number, "team": team}}
    if kind == "domain":
        return {"domain": who}
    return {"email" if "@" in who else "entityId": who} if who else {}
