"""Which handler a request is for.

Paths are matched while still percent-encoded, since `a/compose` and `../x` are legal names.
"""

import re
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from tffs_emulator.api import (
    acls,
    buckets,
    copies,
    folders,
    forms,
    internal,
    notification_configs,
    objects,
    operations,
    policies,
    restores,
    resumable,
    upload_commands,
    uploads,
    xml_buckets,
    xml_multipart,
    xml_objects,
)
from tffs_emulator.api.messages import Reply, Request, decode_segment
from tffs_emulator.errors import ApiError, invalid, quoted, unsupported


class Route(NamedTuple):
    call: str
    handler: Callable[[Request], Awaitable[Reply]] | None  # None for a batch
    needs: str = ""  # permissions, without "storage." and with spaces between
    finds_name: bool = False  # the handler calls `Request.identify` itself


_BUCKET = r"/storage/v1/b/(?P<bucket>[^/]+)"
_OBJECT = rf"{_BUCKET}/o/(?P<name>[^/]+)"
_SOURCE = r"/storage/v1/b/(?P<source_bucket>[^/]+)/o/(?P<source_name>[^/]+)"
_DESTINATION = r"b/(?P<bucket>[^/]+)/o/(?P<name>[^/]+)"
_FOLDER = rf"{_BUCKET}/folders/(?P<name>[^/]+)"
_ITEM = r"(?P<item>[^/]+)"
_NOTIFICATIONS = f"{_BUCKET}/notificationConfigs"

_READ, _WRITE, _DELETE, _LIST = "objects.get", "objects.create", "objects.delete", "objects.list"
_COPY = f"{_READ} {_WRITE}"
_RESTORE = f"objects.restore {_WRITE}"

_STAT = Route("stat", objects.get_object, _READ)
_DOWNLOAD = Route("download", objects.download_object, _READ)
_UPLOAD = Route("upload", uploads.upload_media, _WRITE, finds_name=True)
_UPLOAD_TYPES = {
    "media": _UPLOAD,
    "multipart": Route("upload", uploads.upload_multipart, _WRITE, finds_name=True),
    "resumable": Route("start_upload", resumable.start_upload, _WRITE, finds_name=True),
}
# The names that X-Goog-Upload-Protocol has for them.
_UPLOAD_PROTOCOLS = {
    "raw": _UPLOAD,
    "multipart": _UPLOAD_TYPES["multipart"],
    "resumable": Route("start_upload", upload_commands.start_upload, _WRITE, finds_name=True),
}


def _acl_routes(path: str, owner: str) -> list[tuple[str, str, Route]]:
    read, write = f"{owner}.getIamPolicy", f"{owner}.setIamPolicy"
    return [
        ("GET", f"{path}/?", Route("acl", acls.list_entries, read)),
        ("POST", f"{path}/?", Route("acl", acls.put_entry, write)),
        ("GET", f"{path}/{_ITEM}", Route("acl", acls.get_entry, read)),
        ("PUT PATCH", f"{path}/{_ITEM}", Route("acl", acls.put_entry, write)),
        ("DELETE", f"{path}/{_ITEM}", Route("acl", acls.delete_entry, write)),
    ]


_JSON_ROUTES = [
    (methods.split(), re.compile(pattern), route)
    for methods, pattern, route in (
        ("GET HEAD", f"/download{_OBJECT}", _DOWNLOAD),
        ("GET HEAD", _OBJECT, _STAT),
        ("POST PUT DELETE", f"(?:/resumable)?/upload{_BUCKET}/o/?", _UPLOAD),
        ("GET", f"{_BUCKET}/o/?", Route("list", objects.list_objects, _LIST)),
        ("DELETE", _OBJECT, Route("delete", objects.delete_object, _DELETE)),
        ("PATCH PUT", _OBJECT, Route("patch", objects.update_object, "objects.update")),
        ("POST", f"{_OBJECT}/compose", Route("compose", copies.compose_object, _COPY)),
        ("POST", f"{_SOURCE}/copyTo/{_DESTINATION}", Route("copy", copies.copy_object, _COPY)),
        (
            "POST",
            f"{_SOURCE}/rewriteTo/{_DESTINATION}",
            Route("rewrite", copies.rewrite_object, _COPY),
        ),
        (
            "POST",
            f"{_BUCKET}/o/(?P<source_name>[^/]+)/moveTo/o/(?P<name>[^/]+)",
            Route("move", copies.move_object, _WRITE),
        ),
        ("POST", f"{_OBJECT}/restore", Route("restore", restores.restore_object, _RESTORE)),
        ("POST", f"{_BUCKET}/o/bulkRestore", Route("restore", restores.restore_objects, _RESTORE)),
        ("POST", "/batch/storage/v1/?", Route("batch", None)),
        ("GET", "/storage/v1/b/?", Route("bucket", buckets.list_buckets, "buckets.list")),
        ("POST", "/storage/v1/b/?", Route("bucket", buckets.create_bucket, "buckets.create")),
        ("GET", f"{_BUCKET}/?", Route("bucket", buckets.get_bucket, "buckets.get")),
        ("PATCH PUT", f"{_BUCKET}/?", Route("bucket", buckets.update_bucket, "buckets.update")),
        ("DELETE", f"{_BUCKET}/?", Route("bucket", buckets.delete_bucket, "buckets.delete")),
        ("GET", f"{_BUCKET}/storageLayout", Route("bucket", buckets.get_layout, _LIST)),
        *_acl_routes(f"{_OBJECT}/(?P<collection>acl)", "objects"),
        *_acl_routes(f"{_BUCKET}/(?P<collection>acl|defaultObjectAcl)", "buckets"),
        ("GET", f"{_BUCKET}/iam", Route("bucket", policies.get_policy, "buckets.getIamPolicy")),
        ("PUT", f"{_BUCKET}/iam", Route("bucket", policies.set_policy, "buckets.setIamPolicy")),
        ("GET", f"{_BUCKET}/iam/testPermissions", Route("bucket", policies.test_permissions)),
        ("GET", _NOTIFICATIONS, Route("bucket", notification_configs.list_configs, "buckets.get")),
        (
            "POST",
            _NOTIFICATIONS,
            Route("bucket", notification_configs.create_config, "buckets.update"),
        ),
        (
            "GET",
            f"{_NOTIFICATIONS}/{_ITEM}",
            Route("bucket", notification_configs.get_config, "buckets.get"),
        ),
        (
            "DELETE",
            f"{_NOTIFICATIONS}/{_ITEM}",
            Route("bucket", notification_configs.delete_config, "buckets.update"),
        ),
        (
            "GET",
            "/storage/v1/projects/[^/]+/serviceAccount",
            Route("bucket", notification_configs.get_service_account),
        ),
        (
            "POST",
            f"{_BUCKET}/lockRetentionPolicy",
            Route("bucket", buckets.lock_retention_policy, "buckets.update"),
        ),
        ("GET", f"{_BUCKET}/folders/?", Route("folder", folders.list_folders, "folders.list")),
        (
            "POST",
            f"{_BUCKET}/folders/?",
            Route("folder", folders.create_folder, "folders.create", finds_name=True),
        ),
        ("GET", _FOLDER, Route("folder", folders.get_folder, "folders.get")),
        ("DELETE", _FOLDER, Route("folder", folders.delete_folder, "folders.delete")),
        (
            "POST",
            f"{_FOLDER}/deleteRecursive",
            Route("folder", folders.delete_folder_recursively, f"folders.delete {_DELETE}"),
        ),
        (
            "POST",
            f"{_BUCKET}/folders/(?P<source_name>[^/]+)/renameTo/folders/(?P<name>[^/]+)",
            Route("folder", folders.rename_folder, "folders.rename folders.create"),
        ),
        ("GET", f"{_BUCKET}/operations/{_ITEM}", Route("folder", operations.get_operation)),
        ("GET HEAD", "/_internal/healthcheck", Route("", internal.healthcheck)),
        ("PUT", "/_internal/config", Route("", internal.configure)),
        ("PUT POST", "/_internal/reseed", Route("", internal.reseed)),
        ("POST", "/_internal/cool", Route("", internal.cool)),
        ("POST", "/_internal/delete_all", Route("", internal.delete_all)),
        ("GET", "/_internal/faults", Route("", internal.get_faults)),
        ("POST", "/_internal/faults", Route("", internal.add_fault)),
        ("DELETE", "/_internal/faults", Route("", internal.clear_faults)),
        ("GET", "/_internal/requests", Route("", internal.get_requests)),
        ("DELETE", "/_internal/requests", Route("", internal.clear_requests)),
        ("GET", "/_internal/stats", Route("", internal.get_stats)),
    )
]
_JSON_ROOTS = re.compile(r"/_internal/|(/download|(/resumable)?/upload|/batch)?/storage/v1(/|\Z)")
# Under STORAGE_EMULATOR_HOST, Google's Node client leaves out /storage/v1.
_ROOTLESS = re.compile(r"/(b)(?:/|\Z)|/(projects)/[^/]+/serviceAccount\Z")
# Ignoring one of these would, for one, store an ACL document as the object's data.
_XML_SUBRESOURCES = frozenset(
    (
        "acl", "billing", "compose", "cors", "encryption", "encryptionConfig", "lifecycle",
        "location", "logging", "retention", "storageClass", "tagging", "versioning", "versions",
        "websiteConfig",
    )
)  # fmt: skip


def resolve(request: Request) -> Route:
    """Find the route, and fill in the request's bucket and names."""
    host = request.header("Host").partition(":")[0]
    suffix = "." + request.controls.public_host.partition(":")[0]
    if host.endswith(suffix):
        return _resolve_xml(request, f"/{host.removesuffix(suffix)}{request.path}")
    rootless = _ROOTLESS.match(request.path)
    if rootless and not request.store.buckets.find(rootless[1] or rootless[2]):
        request.path = f"/storage/v1{request.path}"
    if _JSON_ROOTS.match(request.path):
        return _resolve_json(request)
    return _resolve_xml(request, request.path)


def _resolve_json(request: Request) -> Route:
    if request.method == "POST":
        request.method = request.header("X-HTTP-Method-Override").upper() or "POST"
    for methods, pattern, route in _JSON_ROUTES:
        if request.method in methods and (found := pattern.fullmatch(request.path)):
            for attribute, segment in found.groupdict().items():
                setattr(request, attribute, decode_segment(segment))
            if route is _STAT and request.query.get("alt") == "media":
                return _DOWNLOAD
            return _resolve_upload(request) if route is _UPLOAD else route
    raise ApiError(404, "Not Found")


def _resolve_upload(request: Request) -> Route:
    if "upload_id" in request.query:
        return _resolve_session(request)
    if request.method != "POST":
        raise invalid("The request has no upload_id.", reason="required")
    protocol = request.header("X-Goog-Upload-Protocol") or request.query.get("upload_protocol")
    if upload_commands.COMMAND in request.headers:
        protocol = "resumable"
    routes = _UPLOAD_PROTOCOLS if protocol else _UPLOAD_TYPES
    kind = protocol or request.query.get("uploadType", "media")
    if kind not in routes:
        raise invalid(f"Invalid uploadType: {quoted(kind)}", reason="invalidParameter")
    return routes[kind]


def _resolve_session(request: Request) -> Route:
    if upload_commands.COMMAND in request.headers and not request.is_xml:
        return Route("upload_chunk", upload_commands.run_command, finds_name=True)
    handler = resumable.cancel_upload if request.method == "DELETE" else resumable.upload_chunk
    return Route("upload_chunk", handler, finds_name=True)


def _resolve_xml(request: Request, path: str) -> Route:
    request.is_xml = True
    bucket, _, name = path.removeprefix("/").partition("/")
    request.bucket, request.name = decode_segment(bucket), decode_segment(name)
    method, query = request.method, request.query
    if subresources := _XML_SUBRESOURCES.intersection(query):
        raise unsupported(f"?{min(subresources)} in the XML API")
    route = None
    if not name:
        route = _resolve_xml_bucket(request) if bucket else None
    elif "upload_id" in query and method in ("PUT", "POST", "DELETE"):
        route = _resolve_session(request)
    elif method == "POST" and request.header("x-goog-resumable") == "start":
        route = Route("start_upload", resumable.start_xml_upload, _WRITE)
    elif "uploadId" in query:
        if method == "PUT" and not _copy_source(request):
            route = Route("upload_chunk", xml_multipart.upload_part, _WRITE)
        elif method == "POST":
            route = Route("compose", xml_multipart.complete_upload, _WRITE)
        elif method == "DELETE":
            route = Route("delete", xml_multipart.abort_upload, _WRITE)
    elif method == "POST" and "uploads" in query:
        route = Route("start_upload", xml_multipart.start_upload, _WRITE)
    elif method in ("GET", "HEAD"):
        route = Route("download" if method == "GET" else "stat", xml_objects.get_object, _READ)
    elif method == "PUT" and (source := _copy_source(request)):
        request.source_bucket, _, request.source_name = source.partition("/")
        route = Route("copy", xml_objects.copy_object, _COPY)
    elif method == "PUT" and "partNumber" not in query:
        route = Route("upload", xml_objects.put_object, _WRITE)
    elif method == "DELETE":
        route = Route("delete", xml_objects.delete_object, _DELETE)
    if not route:
        raise unsupported("this call of the XML API")
    return route


def _resolve_xml_bucket(request: Request) -> Route | None:
    if request.method == "GET" and "uploads" not in request.query:
        return Route("list", xml_buckets.list_objects, _LIST)
    if request.method == "HEAD":
        return Route("bucket", xml_buckets.head_bucket, "buckets.get")
    if request.method == "POST" and "delete" in request.query:
        return Route("batch", xml_buckets.delete_objects, _DELETE)
    if request.method == "POST":
        return Route("upload", forms.upload_form, _WRITE, finds_name=True)
    return None


def _copy_source(request: Request) -> str:
    header = request.header("x-goog-copy-source") or request.header("x-amz-copy-source")
    return decode_segment(header).removeprefix("/")
