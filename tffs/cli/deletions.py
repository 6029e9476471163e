"""The commands that delete files."""

import json
from collections.abc import Iterable

import click

from tffs.cli.arguments import duration, recursive_option
from tffs.cli.listings import summary
from tffs.cli.output import json_option, printable
from tffs.core import paths
from tffs.core.stat import Stat
from tffs.operations import delete
from tffs.storage import get_storage


@click.command()
@click.argument("urls", nargs=-1, required=True)
@recursive_option
@json_option
def rm(urls: tuple[str, ...], recursive: bool, as_json: bool) -> None:
    """Delete files, folders or patterns. A bucket is emptied, and stays."""
    resolved = [paths.resolve_own(url) for url in urls]
    deleted = delete.delete_matches(get_storage(), resolved, recursive=recursive)
    if as_json:
        _print_json(deleted)


def _print_json(entries: Iterable[Stat]) -> None:
    click.echo(json.dumps([summary(it) for it in sorted(entries, key=lambda it: it.url)], indent=2))


@click.command()
@click.argument("url")
@click.option(
    "--min-age",
    default="24h",
    show_default=True,
    callback=duration,
    metavar="TIME",
    help="Spare younger ones, which a running writer may still need.",
)
@click.option("-n", "--dry-run", is_flag=True, help="Only list them.")
@json_option
def gc(url: str, min_age: float, dry_run: bool, as_json: bool) -> None:
    """Delete the temporaries that killed writers left below a folder."""
    storage = get_storage()
    garbage = delete.find_garbage(storage, paths.resolve_own(url), min_age)
    if not dry_run:
        delete.delete_entries(storage, garbage)
    if as_json:
        _print_json(garbage)
        return
    for entry in garbage:
        click.echo(printable(entry.url))
    size = sum(entry.size for entry in garbage)
    click.echo(f"{'would delete' if dry_run else 'deleted'} {len(garbage)} files, {size:,} bytes")
