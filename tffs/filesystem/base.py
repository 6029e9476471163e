"""A filesystem's identity, and its names: `bucket/key` is GCS and `/path` is local."""

import os
import re
from typing import Any, ClassVar

from fsspec import AbstractFileSystem
from fsspec.config import conf
from fsspec.utils import tokenize

from tffs.backends.gcs.resources import public_fields
from tffs.core import paths
from tffs.core.backend import WriteOptions
from tffs.core.stat import Stat
from tffs.errors import InvalidArgumentError
from tffs.files.modes import write_options
from tffs.operations.copy_plans import Operand
from tffs.options import VARIABLES, parse_option
from tffs.storage import get_storage

Info = dict[str, Any]

_OWN_SCHEME = re.compile(r"(?:tffs|gs|gcs|file)(?:://|::)", re.IGNORECASE)
# Libraries pass these to whatever filesystem they are given. None changes a result here.
_GENERIC_OPTIONS = ("listings_expiry_time", "max_paths", "use_listings_cache")
_GENERIC_HINTS = ("batch_size", "cache_options", "cache_type", "chunksize", "refresh", "size")


class _Environment:
    """Part of fsspec's key for its cached instances, so that a changed variable takes effect."""

    def __get__(self, instance: object, owner: type) -> tuple[str | None, ...]:
        return tuple(map(os.environ.get, VARIABLES))


class Base(AbstractFileSystem):  # type: ignore[misc]
    protocol: ClassVar[str | tuple[str, ...]] = "tffs"
    _extra_tokenize_attributes = ("_environment",)
    _environment = _Environment()
    _ignored_arguments: ClassVar[tuple[str, ...]] = _GENERIC_HINTS

    def __init__(self, **options: Any) -> None:
        super().__init__()
        own = {name: value for name, value in options.items() if name not in _GENERIC_OPTIONS}
        configured = conf.get("tffs", {})
        for name, value in own.items():
            # fsspec's variables and .conf files hold only text.
            if isinstance(value, str) and configured.get(name) is value:
                own[name] = parse_option(name, value)
        self._storage = get_storage(own)

    def stats(self) -> dict[str, int]:
        """Running totals for every user of the same options in this process."""
        return self._storage.stats()

    def invalidate_cache(self, path: paths.PathArgument | None = None) -> None:
        """Forget all cached stats and listings. Blocks stay, since they are keyed by version."""
        self._storage.gcs.invalidate_all()

    # fsspec's own token differs from thread to thread.
    def __dask_tokenize__(self) -> str:
        return str(tokenize(type(self), self._storage.options))

    def __eq__(self, other: object) -> bool:
        is_same_kind = isinstance(other, Base) and type(other) is type(self)
        return is_same_kind and other._storage.options == self._storage.options  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return hash(self._storage.options)

    @property
    def fsid(self) -> str:
        return f"tffs-{tokenize(self._storage.options.endpoint_url)}"

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if isinstance(path, list):
            return [cls._strip_protocol(each) for each in path]
        text = paths.text_of(path)
        if scheme := _OWN_SCHEME.match(text):
            rest = text[scheme.end() :]
            # Left as it is, a malformed URL is refused when it is used.
            if scheme[0][0] in "gG" and rest.startswith("/"):
                return text
            text = paths.resolve(text) if scheme[0][0] in "fF" else rest
        elif text in (".", "..", "~") or text.startswith(("./", "../", "~/")):
            text = paths.resolve(os.path.expanduser(text))
        return paths.resolve(text) if text.startswith("/") else text.rstrip("/")

    @classmethod
    def _parent(cls, path: Any) -> str:
        name: str = cls._strip_protocol(path)
        return paths.parent(name) if paths.is_local(name) else name.rpartition("/")[0]

    def _url(self, path: paths.PathArgument) -> str:
        name: str = self._strip_protocol(path)
        has_scheme = ":" in name.partition("/")[0]
        return paths.resolve_own(name if has_scheme or paths.is_local(name) else paths.GCS + name)

    def _is_top(self, path: paths.PathArgument) -> bool:
        """Whether this is the list of buckets."""
        return not self._strip_protocol(path)

    def _operand(self, path: paths.PathArgument) -> Operand:
        return Operand(self._url(path), paths.text_of(path).endswith("/"))

    @staticmethod
    def _name(url: str) -> str:
        return url.removeprefix(paths.GCS)

    def _describe(self, stat: Stat) -> Info:
        info = public_fields(stat.details) if paths.is_gcs(stat.url) else dict(stat.details)
        info.update(
            name=self._name(stat.url), size=stat.size, type="directory" if stat.is_dir else "file"
        )
        if stat.mtime_ns:
            info["mtime"] = stat.mtime_ns / 1e9
        if paths.is_local(stat.url):
            info["islink"] = stat.is_link
        return info

    def _write_options(self, arguments: dict[str, Any]) -> WriteOptions:
        """Take a write's keyword arguments, and refuse any that are left."""
        options = write_options(
            arguments.pop("content_type", None),
            arguments.pop("metadata", None),
            arguments.pop("if_generation_match", None),
        )
        self._refuse(arguments)
        return options

    def _refuse(self, arguments: dict[str, Any]) -> None:
        """A misspelt keyword must not vanish."""
        for name in arguments:
            if name not in self._ignored_arguments:
                raise InvalidArgumentError(name, "unknown argument")
