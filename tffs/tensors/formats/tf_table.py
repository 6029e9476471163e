"""Telling TensorFlow's two table-based formats apart."""

from tffs.tensors.formats import tf_bundle, tf_v1
from tffs.tensors.formats.tf_blocks import list_blocks, read_block
from tffs.tensors.index import Index, Malformed, Source, Sources

_V1_HEADER_TAG = b"\x0a"


def read(sources: Sources, source: Source) -> Index:
    blocks = list_blocks(source.file)
    key, header = (
        next(read_block(source.file, blocks[0][1]), (None, b"")) if blocks else (None, b"")
    )
    if key != b"":
        raise Malformed("it is a sorted table, but has no checkpoint header")
    if header.startswith(_V1_HEADER_TAG):
        return tf_v1.read(sources, source)
    return tf_bundle.read(sources, source, [handle for _, handle in blocks])
