"""The routes under /_internal: fake-gcs-server's, and those that steer and observe a test."""

import dataclasses

from tffs_emulator.access import Access
from tffs_emulator.api.messages import Reply, Request, json_reply
from tffs_emulator.controls import as_names, checked_external_url, checked_token
from tffs_emulator.errors import invalid, quoted, required
from tffs_emulator.faults import fault_from_json
from tffs_emulator.quirks import checked_quirks
from tffs_emulator.store.seeds import seed
from tffs_emulator.values import expect

_SETTINGS: dict[str, type] = {
    "externalUrl": str,
    "publicHost": str,
    "profile": str,
    "strictLimits": bool,
    "token": str,
    "role": str,
    "denied": list,
    "quirks": list,
}


async def healthcheck(request: Request) -> Reply:
    return Reply()


async def configure(request: Request) -> Reply:
    given = await request.json()
    for key, value in given.items():
        if key not in _SETTINGS:
            raise invalid(f"Unknown setting {quoted(key)}; there are {', '.join(_SETTINGS)}.")
        expect(value, _SETTINGS[key], key)
    controls = request.controls
    try:
        external_url = checked_external_url(given.get("externalUrl", controls.external_url))
        token = checked_token(given.get("token", controls.token))
        denied = as_names(given.get("denied", controls.access.denied) or (), "denied")
        access = Access(given.get("role", controls.access.role), denied)
        quirks = checked_quirks(as_names(given.get("quirks", controls.quirks) or (), "quirks"))
        controls.network.select(given.get("profile", controls.network.name))
    except ValueError as error:
        raise invalid(str(error)) from error
    controls.external_url, controls.token = external_url, token
    controls.access, controls.quirks = access, quirks
    controls.public_host = given.get("publicHost") or controls.public_host
    controls.strict_limits = bool(given.get("strictLimits", controls.strict_limits))
    return Reply()


async def reseed(request: Request) -> Reply:
    if request.controls.data:
        seed(request.store, request.controls.data, md5=request.controls.md5, again=True)
    return Reply()


async def cool(request: Request) -> Reply:
    given = {"storageClass": "NEARLINE"} | await request.json()
    for key in ("bucket", "name", "storageClass"):
        if not expect(given.get(key), str, key):
            raise required(key)
    objects = request.store.objects
    objects.cool(objects.get(given["bucket"], given["name"]), given["storageClass"])
    return Reply()


async def delete_all(request: Request) -> Reply:
    request.store.clear()
    request.controls.soft_deleted_bytes = 0
    return Reply()


async def add_fault(request: Request) -> Reply:
    try:
        request.controls.faults.add(fault_from_json(await request.json()))
    except ValueError as error:
        raise invalid(str(error)) from error
    return Reply()


async def get_faults(request: Request) -> Reply:
    faults = request.controls.faults
    pending = [dataclasses.asdict(fault) for fault in faults.pending]
    return json_reply({"fired": faults.fired, "pending": pending})


async def clear_faults(request: Request) -> Reply:
    request.controls.faults.clear()
    return Reply()


async def get_requests(request: Request) -> Reply:
    records = request.controls.requests.copy()
    return json_reply({"requests": [dataclasses.asdict(record) for record in records]})


async def clear_requests(request: Request) -> Reply:
    request.controls.requests.clear()
    return Reply()


async def get_stats(request: Request) -> Reply:
    return json_reply({"softDeletedBytes": request.controls.soft_deleted_bytes})
