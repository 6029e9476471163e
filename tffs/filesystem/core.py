"""The filesystem, put together from its groups of methods. Pickles name this module."""

from tffs.filesystem.async_methods import AsyncMethods
from tffs.filesystem.delete_methods import DeleteMethods
from tffs.filesystem.folder_methods import FolderMethods
from tffs.filesystem.list_methods import ListMethods
from tffs.filesystem.move_methods import MoveMethods
from tffs.filesystem.read_methods import ReadMethods
from tffs.filesystem.url_methods import UrlMethods
from tffs.filesystem.write_methods import WriteMethods


class TffsFileSystem(
    AsyncMethods,
    DeleteMethods,
    FolderMethods,
    ListMethods,
    MoveMethods,
    ReadMethods,
    UrlMethods,
    WriteMethods,
):
    """GCS as `bucket/key` and the local disk as `/path`, for fsspec. Threads may share one.

    A name that ends in a slash is always a folder. A keyword that a method does not know is
    refused, except for fsspec's hints on caching and batching, which change no result.

    Args:
        version_aware: Read `bucket/key#123` and `bucket/key?generation=123` as that generation.
        anon: The same as `token="anon"`.
        asynchronous: Have fsspec use the coroutines, such as `_cat_file`.
        **options: The fields of `tffs.Options`, and defaults for `open`'s `block_size`,
            `encoding`, `errors` and `newline`.

    Raises:
        ValueError: An option is unknown or out of range.

    Example:
        ```python
        fs = fsspec.filesystem("tffs", retry_timeout=600)
        fs.pipe("bucket/key", b"data")
        ```
    """
