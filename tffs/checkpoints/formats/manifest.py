"""The file whose creation commits one step of a CheckpointManager."""

import json
import re
from collections.abc import Iterable
from typing import Any

from tffs.checkpoints.formats.detection import read_index
from tffs.checkpoints.formats.index import Index, Malformed, Source, Sources, blame, damaged, quoted
from tffs.checkpoints.formats.safetensors import header
from tffs.core.checksums import crc32c
from tffs.errors import NotFoundError, UnimplementedError

_VERSION = 1
_FILE_NAME = re.compile(r"step-([0-9]{9}|[1-9][0-9]{9,18})\.tffs\.json")


def file_name(step: int) -> str:
    return f"step-{step:09}.tffs.json"


def steps_among(names: Iterable[str]) -> list[int]:
    return sorted(int(found[1]) for name in names if (found := _FILE_NAME.fullmatch(name)))


def build(step: int, name: str, size: int, header: bytes) -> bytes:
    """The header holds every tensor's checksum, so its own checksum vouches for the whole file."""
    file = {"name": name, "size": size, "header_crc32c": crc32c(header)}
    document = {"tffs_checkpoint": _VERSION, "step": step, "file": file}
    return json.dumps(document, indent=2).encode() + b"\n"


def described_file(url: str, document: Any) -> tuple[str, int, int]:
    """The name, size and header checksum of the step's file."""
    match document:
        case {"tffs_checkpoint": version} if version != _VERSION:
            raise UnimplementedError(
                url, f"this manifest has version {quoted(version)}; upgrade tffs to read it"
            )
        case {"file": {"name": str(name), "size": int(size), "header_crc32c": int(checksum)}}:
            return name, size, checksum
    raise Malformed("the manifest does not describe a file")


def read(sources: Sources, source: Source, document: Any) -> Index:
    name, size, checksum = described_file(source.url, document)
    data = sources.beside(source, name)
    try:
        index = read_index(sources, data, ("safetensors.header",))
    except NotFoundError:
        raise NotFoundError(data.url, "this step's file is missing") from None
    with blame(data.url):
        if data.file.size != size or crc32c(header.read_header(data)) != checksum:
            raise damaged(data.url, None, "its size or checksum is not what the manifest recorded")
    return index
