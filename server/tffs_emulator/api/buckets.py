"""The JSON API's bucket calls."""

from tffs_emulator.api.messages import Reply, Request
from tffs_emulator.errors import required
from tffs_emulator.store.pages import PAGE_SIZE, Mark
from tffs_emulator.store.rules import is_hierarchical
from tffs_emulator.values import Json


def describe_bucket(resource: Json, origin: str) -> Json:
    return resource | {"selfLink": f"{origin}/storage/v1/b/{resource['name']}"}


async def list_buckets(request: Request) -> Reply:
    if not request.query.get("project"):
        raise required("project")
    buckets = request.store.buckets
    after = Mark.from_token(request.query.get("pageToken", "")).name
    limit = min(request.number("maxResults") or PAGE_SIZE, PAGE_SIZE)
    prefix = request.query.get("prefix", "")
    names = [name for name in buckets.names() if name.startswith(prefix) and name.encode() > after]
    page: Json = {"kind": "storage#buckets"}
    if names:
        page["items"] = [describe_bucket(buckets.get(n), request.origin) for n in names[:limit]]
    if len(names) > limit:
        page["nextPageToken"] = Mark(names[limit - 1].encode()).token
    return request.reply(page)


async def create_bucket(request: Request) -> Reply:
    resource = request.store.buckets.create(await request.json())
    request.record.bucket = resource["name"]
    return request.reply(describe_bucket(resource, request.origin))


async def get_bucket(request: Request) -> Reply:
    resource = request.store.buckets.get(request.bucket)
    request.conditions().check(resource)
    return request.reply(describe_bucket(resource, request.origin))


async def update_bucket(request: Request) -> Reply:
    given = await request.json()
    resource = request.store.buckets.update(
        request.bucket, given, request.conditions(), merge=request.method == "PATCH"
    )
    return request.reply(describe_bucket(resource, request.origin))


async def lock_retention_policy(request: Request) -> Reply:
    if request.number("ifMetagenerationMatch") is None:
        raise required("ifMetagenerationMatch")
    resource = request.store.buckets.lock_retention_policy(request.bucket, request.conditions())
    return request.reply(describe_bucket(resource, request.origin))


async def delete_bucket(request: Request) -> Reply:
    request.store.buckets.delete(request.bucket, request.conditions())
    return Reply(204)


async def get_layout(request: Request) -> Reply:
    resource = request.store.buckets.get(request.bucket)
    placement = ("location", "locationType", "customPlacementConfig")
    return request.reply(
        {
            "kind": "storage#storageLayout",
            "bucket": request.bucket,
            **{key: resource[key] for key in placement if key in resource},
            "hierarchicalNamespace": {"enabled": is_hierarchical(resource)},
        }
    )


async def test_permissions(request: Request) -> Reply:
    asked = request.values("permissions")
    if not asked:
        raise required("permissions")
    request.store.buckets.get(request.bucket)
    reply: Json = {"kind": "storage#testIamPermissionsResponse"}
    if held := [name for name in asked if name in request.controls.access.granted]:
        reply["permissions"] = held
    return request.reply(reply)
