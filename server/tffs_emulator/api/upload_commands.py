"""Resumable uploads steered by X-Goog-Upload-Command, as Google's Ruby client sends them.

Each command has a twin in the usual protocol, which does the work.
"""

from tffs_emulator.api import resumable
from tffs_emulator.api.messages import Reply, Request
from tffs_emulator.errors import invalid, quoted, required
from tffs_emulator.values import parse_int

COMMAND = "X-Goog-Upload-Command"
_OFFSET = "X-Goog-Upload-Offset"
_STATUS = "X-Goog-Upload-Status"


async def start_upload(request: Request) -> Reply:
    if _commands(request) != {"start"}:
        raise invalid(f"An upload begins with the {COMMAND} start.")
    for field in ("Type", "Length"):
        if value := request.header(f"X-Goog-Upload-Header-Content-{field}"):
            request.headers[f"X-Upload-Content-{field}"] = value
    reply = await resumable.start_upload(request)
    reply.headers |= {
        _STATUS: "active",
        "X-Goog-Upload-URL": reply.headers.pop("Location"),
        "X-Goog-Upload-Chunk-Granularity": str(resumable.QUANTUM),
    }
    return reply


async def run_command(request: Request) -> Reply:
    commands = _commands(request)
    if commands == {"cancel"}:
        reply = await resumable.cancel_upload(request)
        if reply.status == 499:
            return Reply(200, {_STATUS: "cancelled"})
    else:
        request.headers["Content-Range"] = f"bytes {_content_range(request, commands)}"
        reply = await resumable.upload_chunk(request)
    if reply.status >= 400:
        return reply
    received = {"X-Goog-Upload-Size-Received": str(resumable.bytes_received(request))}
    if not reply.body:
        return Reply(200, received | {_STATUS: "active"})
    return Reply(200, reply.headers | received | {_STATUS: "final"}, reply.body)


def _commands(request: Request) -> set[str]:
    return set(request.header(COMMAND).lower().replace(",", " ").split())


def _content_range(request: Request, commands: set[str]) -> str:
    if commands == {"query"}:
        return "*/*"
    if not commands or not commands <= {"upload", "finalize"}:
        raise invalid(f"Invalid {COMMAND}: {quoted(request.header(COMMAND))}")
    offset = parse_int(request.headers.get(_OFFSET), _OFFSET)
    if offset is None:
        if "upload" in commands:
            raise required(_OFFSET)
        offset = resumable.bytes_received(request)
    if "finalize" in commands:
        return f"{offset}-*/*"
    if request.content_length is None:
        raise required("Content-Length")
    return f"{offset}-{offset + request.content_length - 1}/*"
