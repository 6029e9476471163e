"""Recognising a file by its content, and handing it to its format's module."""

import codecs
from importlib import import_module
from typing import Any

from tffs.checkpoints.formats.index import Index, Malformed, blame, read_index_file
from tffs.checkpoints.formats.json_text import parse_json as parse_json
from tffs.checkpoints.formats.sources import Source, Sources
from tffs.checkpoints.formats.sources import open_for_index as open_for_index
from tffs.core import paths
from tffs.errors import (
    InvalidArgumentError,
)
from tffs.options import KIB
from tffs.runtime.random_access import RandomAccessFile

_TABLE_MAGIC = bytes.fromhex("57fb808b247547db")
_TORCH_LEGACY_MAGIC = bytes.fromhex("8a0a6cfc9c46f9206aa85019")
_PICKLE_STARTS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
_LOOKALIKES = (
    (b"version https://git-lfs", "a Git LFS pointer, not the file itself; run `git lfs pull`"),
    (b"/annex/objects/", "a git-annex pointer, not the file itself; run `git annex get`"),
    (b"<!doctype html", "an HTML page, probably an error saved by a failed download"),
    (b"<html", "an HTML page, probably an error saved by a failed download"),
    (b"<?xml", "an XML document, probably an error saved by a failed download"),
    (b"\x89hdf", "an HDF5 file (Keras .h5), which tffs does not read"),
    (b"gguf", "a GGUF file, which tffs does not read"),
    (b"\x1f\x8b", "a gzip file; decompress it first"),
    (b"\x28\xb5\x2f\xfd", "a zstd file; decompress it first"),
    (b"par1", "a Parquet file"),
    (codecs.BOM_UTF16_LE, "UTF-16 text; save it as UTF-8"),
    (codecs.BOM_UTF16_BE, "UTF-16 text; save it as UTF-8"),
    (bytes(16), "nothing but zeros at the start, as after an unfinished download"),
)


def read_index(sources: Sources, source: Source, only: tuple[str, ...] = ()) -> Index:
    """`only` lists the modules allowed, so that files which name each other cannot loop."""
    file = open_for_index(source)
    with blame(source.url):
        module = _recognise(file)
        if only and module not in only:
            raise Malformed("it is named by an index, but is not a file of tensors")
        if module == "json":
            document = parse_json(read_index_file(file))
            is_step = isinstance(document, dict) and "tffs_checkpoint" in document
            reader = _module("manifest" if is_step else "shard_index")
            index: Index = reader.read(sources, source, document)
        else:
            index = _module(module).read(sources, source)
    return index


def _module(name: str) -> Any:
    return import_module(f"tffs.checkpoints.formats.{name}")


def _recognise(file: RandomAccessFile) -> str:
    start = file.head(4 * KIB)
    length = int.from_bytes(start[:8], "little")
    opens_object = start[8:].lstrip(b" \t\r\n").startswith(b"{")
    if opens_object and 8 + length <= file.size:
        return "safetensors.header"
    if start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return "archives"
    if start.startswith(b"\x93NUMPY"):
        return "numpy_files"
    if start.startswith(b"\x80") and _TORCH_LEGACY_MAGIC in start[:32]:
        return "torch.legacy"
    if start.startswith(b"\x80") and b"torch.distributed." in start[:128]:
        return "torch.distributed"
    if file.size >= 48 and file.read(file.size - 8, 8) == _TABLE_MAGIC:
        return "tensorflow.table"
    # A length has zeros in its upper bytes, where text in any encoding has fewer.
    if opens_object and start[5:8] == bytes(3) and start[9:10] != b"\0":
        return "safetensors.header"
    text = start.removeprefix(codecs.BOM_UTF8).lstrip()
    if text.lstrip(b"\xff\xfe\0 \t\r\n").startswith(b"{"):
        return "json"
    if b"model_checkpoint_path" in text:
        return "tensorflow.state"
    if start[8:].startswith(b'{"'):
        return "safetensors.header"
    raise _unknown(file, start, text.lower())


def _unknown(file: RandomAccessFile, start: bytes, text: bytes) -> Exception:
    name = paths.basename(file.url)
    is_text = start.isascii() and b"\0" not in start
    if not file.size:
        return Malformed("the file is empty")
    if known := [what for magic, what in _LOOKALIKES if text.startswith(magic)]:
        looks = known[0]
    elif ".data-" in name:
        looks = "a TensorFlow data shard, and the .index beside it is missing"
    elif start[257:262] == b"ustar":
        looks = "a tar archive; unpack it first (torch's tar format of 2016 is not supported)"
    elif start.startswith(_PICKLE_STARTS):
        looks = "a plain pickle, which tffs never runs; write it with torch.save"
    elif not is_text and name.endswith(".safetensors"):
        return Malformed("it has no safetensors header, so it is probably truncated or damaged")
    elif not is_text and (name.endswith(".index") or start.startswith(b"\x00\x00")):
        return Malformed("it has no table footer; as a TensorFlow file it was probably cut short")
    else:
        looks = f"{'text' if is_text else 'binary data'} that starts {start[:24]!r}"
    return InvalidArgumentError(
        file.url, f"not a checkpoint that tffs knows: it looks like {looks}"
    )
