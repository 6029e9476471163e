"""The record of what clients asked for."""

from collections.abc import Mapping
from dataclasses import dataclass, field

LOG_LENGTH = 100_000

# An upload id or a signature lets its holder act without a token.
_SECRETS = ("upload_id", "access_token", "oauth_token", "key")
_SECRET_ENDINGS = ("signature", "credential", "security-token")


@dataclass(slots=True)
class RequestRecord:
    """One HTTP request. It is logged on arrival and filled in as it is served.

    Attributes:
        method: The HTTP method.
        call: The call's name, as in `Fault.call`; empty if there is no such route.
        bucket: The bucket's name; empty if there is none.
        name: The object's name (of a copy: the destination's); empty if there is none.
        status: The reply's status; 0 while there is none.
        query: The URL's parameters, with upload ids, tokens and signatures redacted.
        range: The request's Range header, or an upload chunk's Content-Range.
        bytes_in: Bytes of the request's body that were read.
        bytes_out: Bytes of the reply's body that were handed to the connection.

    Example:
        ```python
        downloaded = sum(r.bytes_out for r in gcs.requests if r.call == "download")
        ```
    """

    method: str
    call: str = ""
    bucket: str = ""
    name: str = ""
    status: int = 0
    query: dict[str, str] = field(default_factory=dict)
    range: str | None = None
    bytes_in: int = 0
    bytes_out: int = 0


def without_secrets(query: Mapping[str, str]) -> dict[str, str]:
    return {
        key: "REDACTED" if key in _SECRETS or key.lower().endswith(_SECRET_ENDINGS) else value
        for key, value in query.items()
    }
