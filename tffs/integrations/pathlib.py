"""`UPath("tffs://...")`, which universal_pathlib finds through an entry point."""

import fsspec
from upath import UPath

# UPath parses by the filesystem's own rules only once fsspec has loaded its class.
fsspec.get_filesystem_class("tffs")


class TffsPath(UPath):  # type: ignore[misc]
    """`tffs://bucket/key` is on GCS, and `tffs:///path` on the local disk."""

    __slots__ = ()
