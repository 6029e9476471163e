"""WebDataset, which opens URLs through a table of its own and not through fsspec."""

from typing import IO, Any

from webdataset.gopen import gopen_schemes

import tffs
from tffs.errors import InvalidArgumentError
from tffs.options import StorageOptions

__all__ = ["register"]


def register(*schemes: str, storage_options: StorageOptions = None) -> None:
    """Have WebDataset read and write these URLs with tffs, in this process and its forks.

    Args:
        *schemes: Any of "tffs", "gs" and "gcs". The default is all three.
        storage_options: As for `tffs.open`.

    Raises:
        InvalidArgumentError: tffs does not serve a scheme.

    Example:
        ```python
        from tffs.integrations.webdataset import register

        register()
        samples = webdataset.WebDataset("gs://bucket/train-{000..127}.tar", shardshuffle=False)
        ```
    """
    served = ("tffs", "gs", "gcs")
    if unknown := set(schemes) - set(served):
        raise InvalidArgumentError(repr(unknown.pop()), f"tffs serves {', '.join(served)}")

    def open_shard(url: str, mode: str = "rb", bufsize: int = 0) -> IO[Any]:
        file: IO[Any] = tffs.open(url, mode, storage_options=storage_options)
        return file

    gopen_schemes.update(dict.fromkeys(schemes or served, open_shard))
