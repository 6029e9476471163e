"""Telling the zip-based formats apart."""

from tffs.checkpoints.formats.index import Index
from tffs.checkpoints.formats.sources import Source, Sources
from tffs.checkpoints.formats.zip_directory import Archive
from tffs.checkpoints.names import listed
from tffs.errors import InvalidArgumentError


def read(sources: Sources, source: Source) -> Index:
    archive = Archive(source, source.file)
    if any(name.rpartition("/")[2] == "data.pkl" for name in archive.members):
        from tffs.checkpoints.formats.torch.archive import read_archive

        return read_archive(archive)
    if not archive.members or any(name.endswith(".npy") for name in archive.members):
        from tffs.checkpoints.formats import numpy_files

        return numpy_files.read_archive(archive)
    raise InvalidArgumentError(
        source.url,
        f"not a checkpoint that tffs knows: it looks like a zip of {listed(archive.members)}",
    )
