"""The fsspec filesystem."""

from tffs.filesystem.core import TffsFileSystem

__all__ = ["TffsFileSystem"]
