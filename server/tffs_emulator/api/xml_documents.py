"""Reading and writing the XML API's documents."""

import base64
import re
from collections.abc import Sequence
from xml.etree import ElementTree

from tffs_emulator.api.messages import Reply
from tffs_emulator.errors import ApiError, invalid
from tffs_emulator.values import Json

Elements = Sequence[tuple[str, "str | int | Elements | None"]]
"""Tags, each with its text or children. One whose value is None is left out."""

_NAMESPACE = "http://s3.amazonaws.com/doc/2006-03-01/"
# Object names may hold control characters, which ElementTree would write out raw.
_NEEDS_ESCAPE = re.compile("[&<>\x00-\x1f\ufffe\uffff]")
_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;"}


def xml_reply(root: str, elements: Elements, headers: dict[str, str] | None = None) -> Reply:
    return _reply(200, f'<{root} xmlns="{_NAMESPACE}">{_render(elements)}</{root}>', headers or {})


def xml_error(error: ApiError) -> Reply:
    elements = [("Code", error.code), ("Message", error.message), ("Details", error.message)]
    return _reply(error.status, _render([("Error", elements)]), error.headers)


def parse_xml(body: bytes, root: str) -> ElementTree.Element:
    try:
        text = body.decode()
        if "<!DOCTYPE" in text:
            raise ValueError("a DOCTYPE is not allowed")
        document = ElementTree.fromstring(text)
    except (ValueError, ElementTree.ParseError) as error:
        raise invalid(f"The XML is not well-formed: {error}", code="MalformedXML") from error
    if document.tag.rpartition("}")[2] != root:
        raise invalid(f"The XML's root element must be {root}.", code="MalformedXML")
    return document


def xml_etag(resource: Json) -> str:
    if md5 := resource.get("md5Hash"):
        return f'"{base64.b64decode(md5).hex()}"'
    return f'"-{resource["generation"]}"'


def _reply(status: int, document: str, headers: dict[str, str]) -> Reply:
    body = f"<?xml version='1.0' encoding='UTF-8'?>{document}".encode()
    return Reply(status, headers | {"Content-Type": "application/xml; charset=UTF-8"}, body)


def _render(elements: Elements) -> str:
    return "".join(
        f"<{tag}>{_escape(str(value)) if isinstance(value, str | int) else _render(value)}</{tag}>"
        for tag, value in elements
        if value is not None
    )


def _escape(text: str) -> str:
    return _NEEDS_ESCAPE.sub(lambda found: _ENTITIES.get(found[0], f"&#{ord(found[0])};"), text)
