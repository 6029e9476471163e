"""The XML API's calls on a bucket: listing and bulk deletion."""

from urllib.parse import quote

from tffs_emulator.api.messages import Reply, Request
from tffs_emulator.api.objects import next_page
from tffs_emulator.api.xml_documents import Elements, parse_xml, xml_etag, xml_reply
from tffs_emulator.errors import ApiError, invalid
from tffs_emulator.store.pages import PAGE_SIZE, Mark, Selection
from tffs_emulator.values import MAX_INT64

_MAX_DELETIONS = 1000
_MAX_DELETE_BYTES = 2 << 20


async def head_bucket(request: Request) -> Reply:
    request.store.buckets.get(request.bucket)
    return Reply()


async def list_objects(request: Request) -> Reply:
    query = request.query
    is_version_2 = query.get("list-type") == "2"
    is_encoded = query.get("encoding-type") == "url"

    def text(value: str) -> str:
        return quote(value) if is_encoded else value

    prefix, delimiter = query.get("prefix", ""), query.get("delimiter", "")
    start_after = query.get("start-after", "")
    selection = Selection(request.bucket, prefix, delimiter, start_after and f"{start_after}\0")
    if is_version_2:
        after = Mark.from_token(query.get("continuation-token", ""))
    else:
        after = Mark(query.get("marker", "").encode(), MAX_INT64)
    limit = min(request.number("max-keys") or PAGE_SIZE, PAGE_SIZE)
    page = next_page(request, selection, after, limit)
    elements: list[tuple[str, str | int | Elements | None]] = [
        ("Name", request.bucket),
        ("Prefix", text(prefix)),
        ("Delimiter", text(delimiter) or None),
        ("EncodingType", "url" if is_encoded else None),
        ("MaxKeys", limit),
        ("KeyCount", len(page.items) + len(page.prefixes) if is_version_2 else None),
        ("IsTruncated", "true" if page.next else "false"),
    ]
    if page.next and is_version_2:
        elements.append(("NextContinuationToken", page.next.token))
    elif page.next:
        elements.append(("NextMarker", text(page.next.name.decode())))
    for item in page.items:
        contents = [
            ("Key", text(item["name"])),
            ("Generation", item["generation"]),
            ("MetaGeneration", item["metageneration"]),
            ("LastModified", item["timeCreated"]),
            ("ETag", xml_etag(item)),
            ("Size", item["size"]),
        ]
        elements.append(("Contents", contents))
    elements += [("CommonPrefixes", [("Prefix", text(folder))]) for folder in page.prefixes]
    return xml_reply("ListBucketResult", elements)


async def delete_objects(request: Request) -> Reply:
    document = parse_xml(await request.read(_MAX_DELETE_BYTES), "Delete")
    names = [entry.findtext("{*}Key", "") for entry in document.iterfind("{*}Object")]
    if not 1 <= len(names) <= _MAX_DELETIONS or not all(names):
        raise invalid(f"Give 1 to {_MAX_DELETIONS} objects, each with a Key.", code="MalformedXML")
    request.store.buckets.get(request.bucket)
    is_quiet = document.findtext("{*}Quiet") == "true"
    results: list[tuple[str, Elements]] = []
    for name in names:
        try:
            if stored := request.store.objects.find(request.bucket, name):
                request.store.objects.delete(stored, keep_version=True)
        except ApiError as error:
            failure = [("Key", name), ("Code", error.code), ("Message", error.message)]
            results.append(("Error", failure))
        else:
            if not is_quiet:
                results.append(("Deleted", [("Key", name)]))
    return xml_reply("DeleteResult", results)
