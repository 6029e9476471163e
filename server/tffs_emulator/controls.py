"""What a test can change and observe while the emulator runs."""

import re
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path

from tffs_emulator.access import Access
from tffs_emulator.faults import FaultPlan
from tffs_emulator.profiles import Network
from tffs_emulator.quirks import Quirk
from tffs_emulator.request_log import LOG_LENGTH, RequestRecord

HOST_PATTERN = r"(?:[A-Za-z0-9._-]+|\[[0-9A-Fa-f:.]+\])(?::[0-9]{1,5})?"


@dataclass(slots=True)
class Controls:
    network: Network
    strict_limits: bool = False
    token: str | None = None
    md5: bool = True
    data: Path | None = None
    external_url: str | None = None
    public_host: str = "storage.googleapis.com"
    location: str = "US-CENTRAL1"
    cors_headers: tuple[str, ...] | None = None
    access: Access = field(default_factory=Access)
    quirks: tuple[Quirk, ...] = ()
    faults: FaultPlan = field(default_factory=FaultPlan)
    requests: deque[RequestRecord] = field(default_factory=lambda: deque(maxlen=LOG_LENGTH))
    soft_deleted_bytes: int = 0


def invoke(method: str, arguments: tuple[object, ...], controls: Controls) -> object:
    """Call a method by its dotted path. Unlike a lambda, this can be sent to another process."""
    return attrgetter(method)(controls)(*arguments)


def checked_external_url(url: str | None) -> str | None:
    if url and not re.fullmatch(rf"https?://{HOST_PATTERN}(/[\w./~%-]*)?", url, re.ASCII):
        raise ValueError(f"the external URL must look like http://host:port, not {url!r}")
    return url.rstrip("/") if url else None


def as_names(names: str | Iterable[str], what: str) -> tuple[str, ...]:
    """One name, or several, as a tuple."""
    given = (names,) if isinstance(names, str) else tuple(names)
    if not all(isinstance(name, str) for name in given):
        raise ValueError(f"{what} must be strings, not {given!r}")
    return given


def checked_token(token: str | None) -> str | None:
    if token is not None and not (isinstance(token, str) and re.fullmatch(r"[!-~]+", token)):
        raise ValueError("a token must be printable ASCII without spaces")
    return token
