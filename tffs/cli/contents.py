"""The commands that print files."""

import sys
from collections.abc import Iterable

import click

from tffs.cli.listings import matches
from tffs.core import paths
from tffs.errors import IsDirectoryError
from tffs.files.follower import follow
from tffs.files.readable import LocalFile, RemoteFile, open_reader
from tffs.operations import file_copy
from tffs.options import KIB
from tffs.storage import get_storage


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
