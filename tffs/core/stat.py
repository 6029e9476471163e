"""What is known of a file or folder."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True)
class Stat:
    url: str
    size: int = 0
    is_dir: bool = False
    mtime_ns: int = 0
    version: str = ""
    """Changes whenever the content does. Empty for a folder that exists only by implication."""
    crc32c: int | None = None
    """None means unknown: never zero, and never different."""
    is_link: bool = False
    details: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """The backend's own fields: a GCS object resource, or parts of a POSIX stat."""


@dataclass(frozen=True, slots=True)
class PinnedStat(Stat):
    """A version that was asked for by number, so no call moves on to a newer one."""
