"""The commands that describe files."""

import json
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

import click

from tffs.backends.gcs.buckets import list_buckets
from tffs.backends.gcs.resources import public_fields
from tffs.cli.output import json_option, printable
from tffs.core import paths
from tffs.core.stat import Stat
from tffs.operations import patterns, search
from tffs.storage import Storage, get_storage


def matches(storage: Storage, urls: Sequence[str]) -> Iterator[Stat]:
    for url in urls:
        yield from patterns.match(storage, paths.resolve_own(url))[0]


def summary(entry: Stat) -> dict[str, Any]:
    modified = datetime.fromtimestamp(entry.mtime_ns / 1e9, UTC) if entry.mtime_ns else None
    return {
        "name": entry.url,
        "type": "directory" if entry.is_dir else "file",
        "size": entry.size,
        "modified": modified and modified.isoformat(timespec="seconds"),
    }


@click.command()
@click.argument("urls", nargs=-1)
@click.option("-l", "--long", is_flag=True, help="Show sizes and times.")
@click.option("-r", "-R", "--recursive", is_flag=True, help="List all that is below.")
@json_option
def ls(urls: tuple[str, ...], long: bool, recursive: bool, as_json: bool) -> None:
    """List folders, files or patterns; gs:// lists the buckets."""
    storage = get_storage()
    entries: list[Stat] = []
    for url in urls or ["."]:
        if url == paths.GCS:
            entries += list_buckets(storage.gcs.api)
            continue
        found, matched = patterns.match(storage, paths.resolve_own(url))
        if recursive:
            found = patterns.with_contents(storage, found, None, matched=matched)
            entries += found[1:] if found[0].is_dir and not matched else found
        elif found[0].is_dir and not matched:
            entries += sorted(search.find(storage, found[0].url, 1), key=lambda entry: entry.url)
        else:
            entries += found
    if as_json:
        click.echo(json.dumps([summary(entry) for entry in entries], indent=2))
        return
    for entry in entries:
        columns = f"{entry.size:>14}  {summary(entry)['modified'] or '':25}  " if long else ""
        click.echo(columns + printable(entry.url) + "/" * entry.is_dir)


@click.command()
@click.argument("url")
@json_option
def stat(url: str, as_json: bool) -> None:
    """Show all that is known of a file or folder."""
    entry = search.stat_entry(get_storage(), paths.resolve_own(url))
    document = summary(entry)
    document |= {key: it for key, it in public_fields(entry.details).items() if key not in document}
    if as_json:
        click.echo(json.dumps(document, indent=2))
        return
    for key, value in document.items():
        if value is not None:
            click.echo(printable(f"{key}: {value}"))


@click.command()
@click.argument("urls", nargs=-1)
@json_option
def du(urls: tuple[str, ...], as_json: bool) -> None:
    """Total the bytes in each folder, file or match of a pattern."""
    storage = get_storage()
    totals = []
    for top in matches(storage, urls or ["."]):
        files = [
            it for it in (search.find(storage, top.url) if top.is_dir else [top]) if not it.is_dir
        ]
        totals.append({"name": top.url, "size": sum(it.size for it in files), "files": len(files)})
    if as_json:
        click.echo(json.dumps(totals, indent=2))
        return
    for total in totals:
        click.echo(f"{total['size']}\t{printable(str(total['name']))}")
