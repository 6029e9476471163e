"""The JSON API's calls on the folders of a hierarchical bucket."""

import itertools
from urllib.parse import quote

from tffs_emulator.api.messages import Reply, Request
from tffs_emulator.api.operations import run_operation
from tffs_emulator.errors import invalid, required
from tffs_emulator.store.conditions import UNCONDITIONAL
from tffs_emulator.store.folders import Folders
from tffs_emulator.store.pages import PAGE_SIZE, Mark
from tffs_emulator.store.rules import is_hierarchical
from tffs_emulator.values import Json, expect


async def create_folder(request: Request) -> Reply:
    name = expect((await request.json()).get("name"), str, "name")
    if not name:
        raise required("name")
    request.identify(name)
    recursive = request.switch("recursive")
    folder = _folders(request).create(request.bucket, _slashed(name), recursive=recursive)
    return request.reply(_describe(request, folder))


async def get_folder(request: Request) -> Reply:
    return request.reply(_describe(request, _addressed(request)))


async def delete_folder(request: Request) -> Reply:
    _folders(request).delete_empty(request.bucket, _addressed(request)["name"])
    return Reply(204)


async def delete_folder_recursively(request: Request) -> Reply:
    store, name = request.store, _addressed(request)["name"]
    store.folders.require_still(request.bucket, name)

    def work() -> Json:
        with store.database.transaction():
            for child in store.objects.live_names(request.bucket, name):
                store.objects.delete(store.objects.get(request.bucket, child), keep_version=False)
            store.folders.delete_below(request.bucket, name)
        return {}

    return run_operation(request, "delete-folder-recursive", work, {"folderId": name})


async def rename_folder(request: Request) -> Reply:
    folders = _folders(request)
    source, destination = _slashed(request.source_name), _slashed(request.name)
    conditions = request.conditions("ifSource")
    folders.get(
        request.bucket, source, request.conditions() if conditions == UNCONDITIONAL else conditions
    )
    folders.check_rename(request.bucket, source, destination)

    def work() -> Json:
        return _describe(request, folders.rename(request.bucket, source, destination))

    metadata = {"sourceFolderId": source, "destinationFolderId": destination}
    return run_operation(request, "rename-folder", work, metadata, (source, destination))


async def list_folders(request: Request) -> Reply:
    query = request.query
    prefix, delimiter = query.get("prefix", ""), query.get("delimiter", "")
    if prefix and not prefix.endswith("/"):
        raise invalid("The prefix of a folder listing must end with '/'.")
    if delimiter not in ("", "/"):
        raise invalid("The only delimiter of a folder listing is '/'.")
    after = Mark.from_token(query.get("pageToken", "")).name
    start = max(query.get("startOffset", "").encode(), after and after + b"\0")
    end = query.get("endOffset", "")
    limit = min(request.number("pageSize") or PAGE_SIZE, PAGE_SIZE)
    folders = _folders(request).below(request.bucket, prefix, start)
    in_range = itertools.takewhile(lambda folder: not end or folder["name"] < end, folders)
    wanted = (
        folder
        for folder in in_range
        if not delimiter or "/" not in folder["name"][len(prefix) : -1]
    )
    items = list(itertools.islice(wanted, limit + 1))
    page: Json = {"kind": "storage#folders"}
    if items:
        page["items"] = [_describe(request, folder) for folder in items[:limit]]
    if len(items) > limit:
        page["nextPageToken"] = Mark(items[limit - 1]["name"].encode()).token
    return request.reply(page)


def _folders(request: Request) -> Folders:
    if not is_hierarchical(request.store.buckets.get(request.bucket)):
        raise invalid("The bucket does not support hierarchical namespace.")
    return request.store.folders


def _addressed(request: Request) -> Json:
    return _folders(request).get(request.bucket, _slashed(request.name), request.conditions())


def _slashed(name: str) -> str:
    return name if name.endswith("/") else f"{name}/"


def _describe(request: Request, folder: Json) -> Json:
    path = f"storage/v1/b/{request.bucket}/folders/{quote(folder['name'], safe='')}"
    described = folder | {"selfLink": f"{request.origin}/{path}"}
    if operation := request.store.folders.renaming.get((request.bucket, folder["name"])):
        described["pendingRenameInfo"] = {"operationId": operation}
    return described
