"""Object bytes coming in, for every kind of upload: pacing, faults, checksums and the disk."""

import asyncio
import hashlib
from collections.abc import Iterable

from tffs_emulator.api.messages import Chunks, Hangup, Request
from tffs_emulator.store.blobs import Data, Draft
from tffs_emulator.store.checksums import Claim, claim
from tffs_emulator.store.rules import check_object_size
from tffs_emulator.values import Json

_BATCH_BYTES = 1 << 20
_METADATA_PREFIX = "x-goog-meta-"


def header_claims(request: Request) -> list[Claim]:
    if request.has_quirk("ignore_checksums"):
        return []
    pairs = [entry.strip().partition("=") for entry in request.header("X-Goog-Hash").split(",")]
    claims = [claim(name, value) for name, _, value in pairs if name in ("crc32c", "md5")]
    if md5 := request.is_xml and request.header("Content-MD5"):
        claims.append(claim("md5", md5))
    return claims


def resource_claims(request: Request, resource: Json) -> list[Claim]:
    if request.has_quirk("ignore_checksums"):
        return []
    keys = {"crc32c": "crc32c", "md5Hash": "md5"}
    return [claim(name, resource[key]) for key, name in keys.items() if resource.get(key)]


def header_metadata(request: Request, prefixes: tuple[str, ...] = (_METADATA_PREFIX,)) -> Json:
    return {
        header.lower().removeprefix(prefix): request.header(header)
        for header in request.headers
        for prefix in prefixes
        if header.lower().startswith(prefix)
    }


def wants_md5(request: Request, claims: Iterable[Claim]) -> bool:
    return request.controls.md5 or any(algorithm == "md5" for algorithm, _ in claims)


def new_md5(request: Request, claims: Iterable[Claim]) -> "hashlib._Hash | None":
    return hashlib.md5(usedforsecurity=False) if wants_md5(request, claims) else None


def flipped(chunk: bytes | memoryview, index: int) -> bytes:
    damaged = bytearray(chunk)
    damaged[index] ^= 1
    return bytes(damaged)


async def over_network(request: Request, chunks: Chunks) -> Chunks:
    """An upload's data as the profile and the injected faults let it through."""
    check_object_size(request.content_length or 0)
    throttle = request.controls.network.throttle("in")
    position = 0
    async for chunk in chunks:
        span = range(position, position + len(chunk))
        position = span.stop
        if fault := request.fault("cut", "stall", "corrupt", "slow", span=span):
            if fault.kind == "corrupt":
                chunk = flipped(chunk, fault.after - span.start)
            elif fault.kind == "slow":
                await throttle.admit(fault.after - span.start)
                throttle.slow_to(fault.rate)
                span = range(fault.after, span.stop)
            else:
                raise Hangup(stall=fault.kind == "stall")
        await throttle.admit(len(span))
        yield chunk
    if not position and (fault := request.fault("cut", "stall", span=range(1))):
        raise Hangup(stall=fault.kind == "stall")


async def receive(chunks: Chunks, draft: Draft) -> Data:
    batch: list[bytes | memoryview] = []
    size = 0
    async for chunk in chunks:
        batch.append(chunk)
        size += len(chunk)
        if not draft.md5:
            draft.write(batch)
        elif size >= _BATCH_BYTES:
            # MD5 costs more than all the rest of an upload; on a thread it has another core.
            await asyncio.to_thread(draft.write, batch)
        else:
            continue
        batch, size = [], 0
    draft.write(batch)
    return draft.finish()
