"""The commands that copy and move files."""

import json
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

import click

from tffs.cli.arguments import keep_option, recursive_option
from tffs.cli.output import json_option, progress_bar
from tffs.core import paths
from tffs.core.backend import ABSENT, WriteOptions
from tffs.errors import IsDirectoryError
from tffs.operations import patterns, tree_copy
from tffs.operations.copy_plans import Operand, Step, plan
from tffs.storage import Storage, get_storage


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
@recursive_option
@keep_option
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
@keep_option
@json_option
def mv(sources: tuple[str, ...], target: str, no_clobber: bool, as_json: bool) -> None:
    """Move files or folders. Each source goes only once its copy is confirmed."""
    storage = get_storage()
    steps = _plan(storage, sources, target, recursive=True)
    with _tracking("Moving", steps) as track:
        tree_copy.move(storage, steps, WriteOptions(ABSENT if no_clobber else None), track)
    if as_json:
        _report(steps)
