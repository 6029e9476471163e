"""The JSON API's calls on the metadata of objects."""

from urllib.parse import quote

from tffs_emulator.api import downloads
from tffs_emulator.api.messages import Reply, Request
from tffs_emulator.errors import invalid, unsupported
from tffs_emulator.store.glob import Glob
from tffs_emulator.store.listing import PAGE_SIZE, Mark, Page, Selection, list_page
from tffs_emulator.store.objects import StoredObject
from tffs_emulator.values import Json

_OWNER = {"entity": "project-owners-0"}


def describe_object(resource: Json, origin: str, *, full: bool = False) -> Json:
    path = f"storage/v1/b/{resource['bucket']}/o/{quote(resource['name'], safe='')}"
    described = resource | {
        "selfLink": f"{origin}/{path}",
        "mediaLink": f"{origin}/download/{path}?generation={resource['generation']}&alt=media",
    }
    if full:
        return {"acl": [_OWNER | {"role": "OWNER"}], "owner": _OWNER} | described
    described.pop("acl", None)
    return described


def describe_for(request: Request, resource: Json) -> Json:
    return describe_object(resource, request.origin, full=request.query.get("projection") == "full")


def object_reply(request: Request, stored: StoredObject) -> Reply:
    return request.reply(describe_for(request, stored.resource))


async def get_object(request: Request) -> Reply:
    stored = _addressed(request)
    downloads.check_etag(request, stored.resource["etag"])
    return object_reply(request, stored)


async def download_object(request: Request) -> Reply:
    stored = _addressed(request)
    downloads.check_etag(request, stored.resource["etag"])
    return downloads.serve(request, stored, {"ETag": stored.resource["etag"]})


async def update_object(request: Request) -> Reply:
    given = await request.json()
    merge = request.method == "PATCH"
    updated = request.store.objects.update(_addressed(request), given, merge=merge)
    return object_reply(request, updated)


async def delete_object(request: Request) -> Reply:
    keep_version = not request.number("generation")
    request.store.objects.delete(_addressed(request), keep_version=keep_version)
    return Reply(204)


async def list_objects(request: Request) -> Reply:
    _refuse_soft_deleted(request)
    query = request.query
    selection = Selection(
        request.bucket,
        prefix=query.get("prefix", ""),
        delimiter=query.get("delimiter", ""),
        start=query.get("startOffset", ""),
        end=query.get("endOffset", ""),
        glob=Glob(query["matchGlob"]) if query.get("matchGlob") else None,
        versions=request.switch("versions"),
        trailing_delimiter=request.switch("includeTrailingDelimiter"),
    )
    if selection.glob and selection.delimiter not in ("", "/"):
        raise invalid("With matchGlob, the only delimiter allowed is '/'.")
    after = Mark.from_token(query.get("pageToken", ""))
    page = next_page(request, selection, after, request.number("maxResults") or PAGE_SIZE)
    document = {
        "kind": "storage#objects",
        "nextPageToken": page.next and page.next.token,
        "prefixes": page.prefixes,
        "items": [describe_for(request, item) for item in page.items],
    }
    return request.reply({key: value for key, value in document.items() if value})


def next_page(request: Request, selection: Selection, after: Mark, limit: int) -> Page:
    request.store.buckets.get(request.bucket)
    if request.fault("empty_page"):
        return Page(next=after)
    return list_page(request.store.database, selection, after, limit)


def _addressed(request: Request) -> StoredObject:
    _refuse_soft_deleted(request)
    generation = request.number("generation")
    return request.store.objects.get(request.bucket, request.name, generation, request.conditions())


def _refuse_soft_deleted(request: Request) -> None:
    if request.switch("softDeleted"):
        raise unsupported("listing or restoring soft-deleted objects")
