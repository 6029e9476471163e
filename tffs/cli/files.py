"""The commands that print, copy, move and delete files."""

import json
import re
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

import click

from tffs.cli.listings import matches, summary
from tffs.cli.output import json_option, printable, progress_bar
from tffs.core import paths
from tffs.core.backend import ABSENT, WriteOptions
from tffs.core.stat import Stat
from tffs.errors import IsDirectoryError
from tffs.files.follower import follow
from tffs.files.readable import LocalFile, RemoteFile, open_reader
from tffs.operations import delete, file_copy, patterns, tree_copy
from tffs.operations.copy_plans import Operand, Step, plan
from tffs.options import KIB
from tffs.storage import Storage, get_storage

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_recursive_option = click.option("-r", "-R", "--recursive", is_flag=True, help="Take folders too.")
_keep_option = click.option("-n", "--no-clobber", is_flag=True, help="Fail rather than overwrite.")


def _print_bytes(pieces: Iterable[bytes | memoryview]) -> None:
    for piece in pieces:
        sys.stdout.buffer.write(piece)
        sys.stdout.buffer.flush()


@click.command()
@click.argument("urls", nargs=-1, required=True)
def cat(urls: tuple[str, ...]) -> None:
    """Write files' bytes to standard output."""
    storage = get_storage()
    for entry in list(matches(storage, urls)):
        if entry.is_dir:
            raise IsDirectoryError(entry.url)
        _print_bytes(file_copy.pieces(storage, entry))


@click.command()
@click.argument("url")
@click.option("-n", "--lines", type=click.IntRange(0), default=10, show_default=True)
@click.option("-c", "--bytes", "size", type=click.IntRange(0), help="Count bytes, not lines.")
@click.option("-f", "--follow", "keep_going", is_flag=True, help="Go on as the file grows.")
def tail(url: str, lines: int, size: int | None, keep_going: bool) -> None:
    """Write the end of a file to standard output."""
    with open_reader(get_storage(), paths.resolve_own(url)) as file:
        file.seek(_start_of_last(file, lines) if size is None else max(file.size - size, 0))
        _print_bytes(iter(lambda: file.read(256 * KIB), b""))
        printed = file.tell()
    if keep_going:
        _print_bytes(follow(url, start=printed))


def _start_of_last(file: LocalFile | RemoteFile, lines: int) -> int:
    if not lines:
        return file.size
    stop, step = file.size - 1, 64 * KIB  # A final line end does not begin a line.
    while stop > 0:
        start = file.seek(max(stop - step, 0))
        data = file.read(stop - start)
        at = len(data)
        while (at := data.rfind(b"\n", 0, at)) >= 0:
            if not (lines := lines - 1):
                return start + at + 1
        stop, step = start, min(2 * step, 16384 * KIB)
    return 0


def _operand(text: str) -> Operand:
    return Operand(paths.resolve_own(text), text.endswith("/"))


def _plan(storage: Storage, sources: Sequence[str], target: str, recursive: bool) -> list[Step]:
    # Unlike in fsspec, and as in cp and mv, a slash after a source changes nothing.
    operands = [Operand(paths.resolve_own(source), source.endswith("/.")) for source in sources]
    for operand in operands:
        if not recursive:
            found, matched = patterns.match(storage, operand.url)
            if found[0].is_dir and not matched:
                raise IsDirectoryError(operand.url, "it is a folder; add -r")
    chosen = operands[0] if len(operands) == 1 else operands
    return plan(storage, chosen, _operand(target), recursive=recursive)


@contextmanager
def _tracking(description: str, steps: Sequence[Step]) -> Iterator[tree_copy.Tracker]:
    lock = threading.Lock()
    with progress_bar(description, sum(step.source.size for step in steps)) as bar:

        def advance(count: int) -> None:
            with lock:
                bar.update(count)

        yield lambda step: nullcontext(advance)


def _report(steps: Sequence[Step]) -> None:
    files = [step for step in steps if not step.source.is_dir]
    rows = [{"source": it.source.url, "target": it.target, "size": it.source.size} for it in files]
    click.echo(json.dumps(rows, indent=2))


@click.command()
@click.argument("sources", nargs=-1, required=True)
@click.argument("target")
@_recursive_option
@_keep_option
@json_option
def cp(
    sources: tuple[str, ...], target: str, recursive: bool, no_clobber: bool, as_json: bool
) -> None:
    """Copy files, folders or patterns, within or between the disk and GCS."""
    storage = get_storage()
    steps = _plan(storage, sources, target, recursive)
    with _tracking("Copying", steps) as track:
        tree_copy.copy(storage, steps, WriteOptions(ABSENT if no_clobber else None), track)
    if as_json:
        _report(steps)


@click.command()
@click.argument("sources", nargs=-1, required=True)
@click.argument("target")
@click.option("-r", "-R", "--recursive", is_flag=True, expose_value=False, help="Always so.")
@_keep_option
@json_option
def mv(sources: tuple[str, ...], target: str, no_clobber: bool, as_json: bool) -> None:
    """Move files or folders. Each source goes only once its copy is confirmed."""
    storage = get_storage()
    steps = _plan(storage, sources, target, recursive=True)
    with _tracking("Moving", steps) as track:
        tree_copy.move(storage, steps, WriteOptions(ABSENT if no_clobber else None), track)
    if as_json:
        _report(steps)


@click.command()
@click.argument("urls", nargs=-1, required=True)
@_recursive_option
@json_option
def rm(urls: tuple[str, ...], recursive: bool, as_json: bool) -> None:
    """Delete files, folders or patterns. A bucket is emptied, and stays."""
    resolved = [paths.resolve_own(url) for url in urls]
    deleted = delete.delete_matches(get_storage(), resolved, recursive=recursive)
    if as_json:
        _print_json(deleted)


def _print_json(entries: Iterable[Stat]) -> None:
    click.echo(json.dumps([summary(it) for it in sorted(entries, key=lambda it: it.url)], indent=2))


def _duration(context: click.Context, option: click.Parameter, text: str) -> float:
    if found := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)([smhd]?)", text.strip().lower()):
        return float(found[1]) * _SECONDS[found[2]]
    raise click.BadParameter(f"{text!r} is not a time such as 90s, 30m, 12h or 7d")


@click.command()
@click.argument("url")
@click.option(
    "--min-age",
    default="24h",
    show_default=True,
    callback=_duration,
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
