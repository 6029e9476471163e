"""The quirks that change a request before it is served, or a reply after, as a proxy might."""

import re
import time
from email.utils import formatdate

from tffs_emulator.api.messages import Reply, Request
from tffs_emulator.quirks import Quirk

_LATENESS = 3600
_DROPPED_HEADERS: dict[Quirk, str] = {
    "ignore_ranges": "Range",
    "always_inflate": "Accept-Encoding",
}
_DROPPED_PARAMETERS: dict[Quirk, re.Pattern[str]] = {
    "ignore_conditions": re.compile(r"if\w+Match"),
    "ignore_generations": re.compile("generation|sourceGeneration"),
    "ignore_offsets": re.compile("startOffset|endOffset"),
}


def distort_request(request: Request) -> None:
    for quirk in request.controls.quirks:
        if header := _DROPPED_HEADERS.get(quirk):
            request.headers.popall(header, None)
        if pattern := _DROPPED_PARAMETERS.get(quirk):
            query = request.query
            request.query = {key: query[key] for key in query if not pattern.fullmatch(key)}


def distort_reply(request: Request, reply: Reply) -> Reply:
    headers = reply.headers
    if request.has_quirk("bare_downloads") and request.record.call == "download":
        headers = {name: headers[name] for name in headers if not name.startswith("x-goog-")}
    if request.has_quirk("late_clock"):
        headers = headers | {"Date": formatdate(time.time() - _LATENESS, usegmt=True)}
    return Reply(reply.status, headers, reply.body)
