"""The filesystem as a stand-in for gcsfs."""

import re
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote

import fsspec

from tffs.backends.gcs.resources import public_fields, timestamp
from tffs.core import paths
from tffs.core.backend import WriteOptions
from tffs.core.paths import PathArgument
from tffs.core.stat import Stat
from tffs.errors import InvalidArgumentError, UnimplementedError
from tffs.filesystem.base import Info
from tffs.filesystem.core import TffsFileSystem

_SCHEME = re.compile(r"^(?:gs|gcs)(?:://|::)")
# They tune what tffs always does (checksums, fresh listings) or settles in its own way.
_IGNORED_OPTIONS = (
    "access",
    "block_size",
    "cache_timeout",
    "cache_type",
    "check_connection",
    "consistency",
    "loop",
    "requests_timeout",
    "secure_serialize",
    "timeout",
)
# Accepted only when empty: ignoring one would do something other than what was asked.
_UNSUPPORTED = ("acl", "default_acl", "generation", "session_kwargs", "version_aware", "versions")
_FIXED_KEYS = {
    "cache_control": "cacheControl",
    "content_disposition": "contentDisposition",
    "content_encoding": "contentEncoding",
    "content_language": "contentLanguage",
    "custom_time": "customTime",
}


def register(protocol: str = "gs") -> None:
    """Have fsspec serve `gs://` (or `gcs://`) with tffs in this process, in place of gcsfs."""
    if protocol not in GcsFileSystem.protocol:
        raise InvalidArgumentError(repr(protocol), "tffs can stand in for 'gs' and 'gcs'")
    fsspec.register_implementation(protocol, GcsFileSystem, clobber=True)


class GcsFileSystem(TffsFileSystem):
    """Every path is GCS, `/bucket/key` too, and gcsfs's options and `info` keys apply."""

    protocol = ("gs", "gcs")
    _ignored_arguments = (
        *TffsFileSystem._ignored_arguments,
        *("batchsize", "concurrency", "consistency", "timeout"),
    )

    def __init__(
        self, project: str | None = None, *, default_location: str | None = None, **options: Any
    ) -> None:
        _drop_unsupported(options)
        if options.get("token") in ("browser", "cache"):
            raise UnimplementedError("token", "run `gcloud auth application-default login` instead")
        kept = {name: value for name, value in options.items() if name not in _IGNORED_OPTIONS}
        super().__init__(project=project or None, **kept)
        self.project, self._default_location = project, default_location

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if isinstance(path, list):
            return [cls._strip_protocol(each) for each in path]
        return _SCHEME.sub("", paths.text_of(path)).strip("/")

    def _describe(self, stat: Stat) -> Info:
        info = super()._describe(stat)
        info["bucket"] = paths.split_gcs(stat.url)[0]
        if stat.is_dir:
            info["storageClass"] = "DIRECTORY"
        for key, field in (("mtime", "updated"), ("ctime", "timeCreated")):
            if field in info:
                info[key] = datetime.fromtimestamp(timestamp(info[field]), UTC)
        return info

    def _write_options(self, arguments: dict[str, Any]) -> WriteOptions:
        fields = _fixed_fields(arguments.pop("fixed_key_metadata", None))
        if key := arguments.pop("kms_key_name", None):
            fields["kmsKeyName"] = key
        return replace(super()._write_options(arguments), fields=fields)

    def _refuse(self, arguments: dict[str, Any]) -> None:
        _drop_unsupported(arguments)
        super()._refuse(arguments)

    def mkdir(self, path: PathArgument, create_parents: bool = True, **kwargs: Any) -> None:
        """As in gcsfs, a folder that exists is no error."""
        if paths.split_gcs(self._url(path))[1]:
            self.makedirs(path)
        else:
            super().mkdir(path, location=kwargs.pop("location", self._default_location), **kwargs)

    def makedirs(self, path: PathArgument, exist_ok: bool = False) -> None:
        """Do nothing, as gcsfs does: an object's name implies its folders."""

    @property
    def buckets(self) -> list[str]:
        return [name + "/" for name in self.ls("")]

    def split_path(self, path: PathArgument) -> tuple[str, str, None]:
        return *paths.split_gcs(self._url(path)), None

    def url(self, path: PathArgument) -> str:
        bucket, name = paths.split_gcs(self._url(path))
        endpoint = self._storage.gcs.api.endpoint
        return f"{endpoint}/download/storage/v1/b/{bucket}/o/{quote(name, safe='')}?alt=media"

    def getxattr(self, path: PathArgument, attr: str) -> str:
        return str(self.info(path).get("metadata", {})[attr])

    def setxattrs(
        self,
        path: PathArgument,
        content_type: str | None = None,
        content_encoding: str | None = None,
        fixed_key_metadata: dict[str, str] | None = None,
        **metadata: str | None,
    ) -> dict[str, str]:
        """Set custom metadata, or with None remove it, and return all that there is now."""
        named = {"contentType": content_type, "contentEncoding": content_encoding}
        document: dict[str, Any] = {name: value for name, value in named.items() if value}
        document |= _fixed_fields(fixed_key_metadata) | {"metadata": metadata}
        stat = self._storage.gcs.patch(self._url(path), document)
        return dict(public_fields(stat.details).get("metadata", {}))


def _fixed_fields(given: dict[str, str] | None) -> dict[str, str]:
    try:
        return {_FIXED_KEYS[key]: value for key, value in (given or {}).items()}
    except KeyError as error:
        raise InvalidArgumentError("fixed_key_metadata", f"unknown key {error}") from None


def _drop_unsupported(arguments: dict[str, Any]) -> None:
    for name in _UNSUPPORTED:
        if arguments.pop(name, None):
            raise UnimplementedError(name, "tffs does not have this feature of gcsfs")
