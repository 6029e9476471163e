"""Telling the zip-based formats apart."""

from tffs.errors import InvalidArgumentError
from tffs.tensors.formats.zip_directory import Archive
from tffs.tensors.index import Index, Source, Sources
from tffs.tensors.names import listed


def read(sources: Sources, source: Source) -> Index:
    archive = Archive(source, source.file)
    if any(name.rpartition("/")[2] == "data.pkl" for name in archive.members):
        from tffs.tensors.formats import torch_zip

        return torch_zip.read_archive(archive)
    if not archive.members or any(name.endswith(".npy") for name in archive.members):
        from tffs.tensors.formats import numpy_files

        return numpy_files.read_archive(archive)
    raise InvalidArgumentError(
        source.url,
        f"not a checkpoint that tffs knows: it looks like a zip of {listed(archive.members)}",
    )
