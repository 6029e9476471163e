"""Calls on buckets, which no work on objects depends on."""

import errno
from typing import Any

from tffs import errors
from tffs.backends.gcs.api import Api, bucket_path
from tffs.core import paths
from tffs.core.stat import Stat
from tffs.net.retry import Transient


def list_buckets(api: Api) -> list[Stat]:
    pages = api.pages(paths.GCS, "/storage/v1/b", {"project": api.project(paths.GCS)})
    buckets = [item for page in pages for item in page.get("items", [])]
    return [Stat(paths.GCS + item["name"], is_dir=True, details=item) for item in buckets]


def create_bucket(api: Api, url: str, location: str | None = None, **fields: Any) -> None:
    document = {"name": paths.split_gcs(url)[0]} | ({"location": location} if location else {})
    document |= fields
    query = {"project": api.project(url)}
    in_doubt = False

    def attempt() -> None:
        nonlocal in_doubt
        try:
            api.call(url, "POST", "/storage/v1/b", query, document=dict(document))
        except Transient as failure:
            in_doubt |= failure.in_doubt
            raise
        except errors.AbortedError as error:
            if not in_doubt:
                raise errors.AlreadyExistsError(url, str(error.strerror)) from error

    api.retry.run(attempt)


def delete_bucket(api: Api, url: str) -> None:
    """The caller has seen it, so NOT_FOUND means that an earlier attempt worked."""
    try:
        api.retry.run(lambda: api.call(url, "DELETE", bucket_path(url)))
    except errors.NotFoundError:
        pass
    except errors.AbortedError as error:
        raise errors.FailedPreconditionError(url, errno=errno.ENOTEMPTY) from error
