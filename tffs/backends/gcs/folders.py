"""Folders, which GCS lacks: a marker object or any name below makes one."""

from collections.abc import Iterator

from tffs import errors
from tffs.backends.gcs.api import Api, Query, bucket_path
from tffs.backends.gcs.resources import Resource, describe
from tffs.core import paths
from tffs.core.backend import missing_bucket
from tffs.core.stat import Stat


def _pages(api: Api, url: str, query: Query) -> Iterator[Resource]:
    try:
        yield from api.pages(url, f"{bucket_path(url)}/o", query)
    except errors.NotFoundError as error:
        raise missing_bucket(url) from error


def first_objects(api: Api, url: str, count: int) -> list[Stat]:
    """Up to `count` of the objects in or below a folder; its own marker comes first."""
    query = {"prefix": paths.split_gcs(url + "/")[1], "maxResults": count}
    found: list[Stat] = []
    for page in _pages(api, url, query):
        found += [describe(url, item) for item in page.get("items", [])]
        if len(found) >= count or page.get("prefixes"):
            break
    return found


def stat_folder(api: Api, url: str) -> Stat | None:
    """A listing decides even for a bucket, because object roles allow no bucket call."""
    found = first_objects(api, url, 1)
    if found and found[0].url == url:
        return found[0]
    return Stat(url, is_dir=True) if found or not paths.split_gcs(url)[1] else None


def list_folder(api: Api, url: str, recursive: bool, name_prefix: str) -> Iterator[Stat]:
    bucket, prefix = paths.split_gcs(url + "/")
    root = f"{paths.GCS}{bucket}/"
    query = {"prefix": prefix + name_prefix, "delimiter": None if recursive else "/"}
    folders = {url}
    exists = not prefix or bool(name_prefix)
    for page in _pages(api, url, query):
        entries = [describe(url, item) for item in page.get("items", [])]
        entries += [Stat(root + name[:-1], is_dir=True) for name in page.get("prefixes", [])]
        for entry in entries:
            exists = True
            if entry.is_dir and entry.url in folders:
                continue
            if not entry.url.startswith(url + "/"):
                raise errors.InternalError(url, f"the listing holds the stranger {entry.url}")
            implied, folder = [], entry.url.rpartition("/")[0]
            while folder not in folders:
                folders.add(folder)
                implied.append(Stat(folder, is_dir=True))
                folder = folder.rpartition("/")[0]
            yield from reversed(implied)
            if entry.is_dir:
                folders.add(entry.url)
            yield entry
    if not exists:
        raise errors.NotDirectoryError(url) if api.stat(url) else errors.NotFoundError(url)
