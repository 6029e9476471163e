"""Telling TensorFlow's two table-based formats apart."""

from tffs.checkpoints.formats.index import Index, Malformed
from tffs.checkpoints.formats.sources import Source, Sources
from tffs.checkpoints.formats.tensorflow import bundle, v1
from tffs.checkpoints.formats.tensorflow.blocks import list_blocks, read_block

_V1_HEADER_TAG = b"\x0a"


def read(sources: Sources, source: Source) -> Index:
    blocks = list_blocks(source.file)
    key, header = (
        next(read_block(source.file, blocks[0][1]), (None, b"")) if blocks else (None, b"")
    )
    if key != b"":
        raise Malformed("it is a sorted table, but has no checkpoint header")
    if header.startswith(_V1_HEADER_TAG):
        return v1.read(sources, source)
    return bundle.read(sources, source, [handle for _, handle in blocks])
