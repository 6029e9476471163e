"""The JSON API's bucket calls."""

from tffs_emulator.api.acls import bucket_acls
from tffs_emulator.api.messages import Reply, Request
from tffs_emulator.errors import required
from tffs_emulator.store.acls import OWNER, described_acl
from tffs_emulator.store.buckets import NOTIFICATIONS, POLICY
from tffs_emulator.store.pages import PAGE_SIZE, Mark
from tffs_emulator.store.rules import has_uniform_access, is_hierarchical
from tffs_emulator.values import Json

_ACLS = ("acl", "defaultObjectAcl")


def describe_bucket(resource: Json, origin: str, *, full: bool = False) -> Json:
    hidden = (*_ACLS, POLICY, NOTIFICATIONS)
    described = {key: value for key, value in resource.items() if key not in hidden}
    if full and not has_uniform_access(resource):
        described |= {field: described_acl(resource, field) for field in _ACLS}
        described["owner"] = {"entity": OWNER}
    return described | {"selfLink": f"{origin}/storage/v1/b/{resource['name']}"}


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
        page["items"] = [_describe_for(request, buckets.get(n)) for n in names[:limit]]
    if len(names) > limit:
        page["nextPageToken"] = Mark(names[limit - 1].encode()).token
    return request.reply(page)


async def create_bucket(request: Request) -> Reply:
    given = await request.json()
    resource = request.store.buckets.create(given | bucket_acls(request, given, {}))
    request.record.bucket = resource["name"]
    return request.reply(_describe_for(request, resource))


async def get_bucket(request: Request) -> Reply:
    resource = request.store.buckets.get(request.bucket)
    request.conditions().check(resource)
    return request.reply(_describe_for(request, resource))


async def update_bucket(request: Request) -> Reply:
    given = await request.json()
    given |= bucket_acls(request, given, request.store.buckets.get(request.bucket))
    resource = request.store.buckets.update(
        request.bucket, given, request.conditions(), merge=request.method == "PATCH"
    )
    return request.reply(_describe_for(request, resource))


async def lock_retention_policy(request: Request) -> Reply:
    if request.number("ifMetagenerationMatch") is None:
        raise required("ifMetagenerationMatch")
    resource = request.store.buckets.lock_retention_policy(request.bucket, request.conditions())
    return request.reply(_describe_for(request, resource))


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


def _describe_for(request: Request, resource: Json) -> Json:
    return describe_bucket(resource, request.origin, full=request.wants_acls)
