"""Long-running operations: work whose failure comes inside a 200."""

import asyncio
import secrets
from collections.abc import Callable

from tffs_emulator.api.messages import Reply, Request
from tffs_emulator.errors import ApiError
from tffs_emulator.values import Json, now

_SLOW_SECONDS = 0.3
_GRPC_CODES = {400: 3, 403: 7, 404: 5, 409: 10, 412: 9}
_GRPC_UNKNOWN = 2
_waiting: set[asyncio.Task[None]] = set()  # The loop holds its tasks only weakly.


def run_operation(
    request: Request,
    kind: str,
    work: Callable[[], Json],
    metadata: Json,
    folders: tuple[str, ...] = (),
) -> Reply:
    """Do `work` at once or, if operations are slow, later, with `folders` closed until then."""
    identifier, store = secrets.token_hex(12), request.store
    common = {"type": kind, "createTime": now(), "updateTime": now(), "progressPercent": 0}
    operation: Json = {
        "kind": "storage#operation",
        "name": f"projects/_/buckets/{request.bucket}/operations/{identifier}",
        "selfLink": f"{request.origin}/storage/v1/b/{request.bucket}/operations/{identifier}",
        "metadata": metadata | {"commonMetadata": common},
    }
    store.operations[request.bucket, identifier] = operation

    def finish() -> None:
        try:
            operation["response"] = work()
        except ApiError as error:
            code = _GRPC_CODES.get(error.status, _GRPC_UNKNOWN)
            operation["error"] = {"code": code, "message": error.message}
        common.update(endTime=now(), updateTime=now(), progressPercent=100)
        operation["done"] = True

    async def finish_later() -> None:
        await asyncio.sleep(_SLOW_SECONDS)
        for folder in folders:
            store.folders.renaming.pop((request.bucket, folder), None)
        finish()

    if request.has_quirk("slow_operations"):
        store.folders.renaming |= {(request.bucket, folder): identifier for folder in folders}
        task = asyncio.create_task(finish_later())
        _waiting.add(task)
        task.add_done_callback(_waiting.discard)
    else:
        finish()
    return request.reply(operation)


async def get_operation(request: Request) -> Reply:
    operation = request.store.operations.get((request.bucket, request.item))
    if not operation:
        raise ApiError(404, "The operation does not exist.")
    return request.reply(operation)
