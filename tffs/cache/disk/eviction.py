"""What the cache holds, and deleting the least recently used of it."""

import errno
import json
import os
import shutil
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from tffs.cache.disk.entries import DATA, RECORD, Key, size_in
from tffs.cache.disk.holds import claim
from tffs.cache.disk.layout import Layout


@dataclass(frozen=True, slots=True)
class Item:
    folder: Path
    size: int
    used: float
    """When it was last asked for, in Unix seconds."""
    snapshots: tuple[Path, ...]
    """The folders that link to it, and go when it does."""

    def describe(self) -> tuple[str, str]:
        """The URL and the version, or placeholders if the record is damaged."""
        try:
            record = json.loads((self.folder / RECORD).read_bytes())
            return str(record["url"]), str(record["version"])
        except (OSError, ValueError, LookupError, TypeError):
            return "(damaged)", ""

    def is_in_use(self) -> bool:
        return not all(map(_is_free, (self.folder / DATA, *self.snapshots)))


def _is_free(path: Path) -> bool:
    with claim(path) as is_free:
        return is_free


def inventory(layout: Layout) -> list[Item]:
    """The least recently used first."""
    linked: defaultdict[int, set[Path]] = defaultdict(set)
    for snapshot in layout.snapshots.iterdir():
        for inode in _inodes_in(snapshot):
            linked[inode].add(snapshot)
    items = []
    for folder in layout.entries.iterdir():
        with suppress(FileNotFoundError):
            snapshots = tuple(it for inode in _inodes_in(folder) for it in linked[inode])
            items.append(Item(folder, size_in(folder.name), folder.stat().st_mtime, snapshots))
    return sorted(items, key=lambda item: item.used)


def _inodes_in(top: Path) -> Iterator[int]:
    for folder, _, names in os.walk(top):
        for name in names:
            with suppress(FileNotFoundError):
                yield os.lstat(os.path.join(folder, name)).st_ino


def evict(layout: Layout, item: Item) -> bool:
    """False, with nothing deleted, if it is in use."""
    with ExitStack() as claims:
        if not all(claims.enter_context(claim(it)) for it in (item.folder / DATA, *item.snapshots)):
            return False
        for folder in (*item.snapshots, item.folder):
            layout.remove(folder)
        return True


def prune(layout: Layout, max_size: float, used_before: float) -> list[Item]:
    """Evict what was last used before that time, and then down to `max_size`. Returns what went."""
    layout.sweep()
    items = inventory(layout)
    total, evicted = sum(item.size for item in items), []
    for item in items:
        if (total > max_size or item.used < used_before) and evict(layout, item):
            total -= item.size
            evicted.append(item)
    for orphan in set(layout.snapshots.iterdir()).difference(*(it.snapshots for it in items)):
        with claim(orphan) as is_free:
            if is_free:
                layout.remove(orphan)
    return evicted


def make_room(layout: Layout, keys: Collection[Key], max_size: int) -> None:
    """Evict others until these fit both the limit and the disk. If they cannot, evict nothing."""
    present = set(os.listdir(layout.entries))
    missing = {key.name for key in keys} - present
    if not missing:
        return
    layout.sweep()
    drafts = set(os.listdir(layout.drafts))
    over_limit = sum(map(size_in, present | drafts | missing)) - max_size
    to_write = sum(size_in(name) - drafted(layout, name) for name in drafts | missing)
    over_disk = to_write - shutil.disk_usage(layout.root).free
    if (excess := max(over_limit, over_disk)) <= 0:
        return
    wanted, victims = {key.name for key in keys}, []
    for item in inventory(layout):
        if excess > 0 and item.folder.name not in wanted and not item.is_in_use():
            victims.append(item)
            excess -= item.size
    if excess > 0:
        advice = "raise disk_cache_max_size (TFFS_DISK_CACHE_MAX_SIZE), or let go of files in use"
        if over_disk > over_limit:
            advice = "free some of that disk, or set disk_cache_dir (TFFS_DISK_CACHE_DIR)"
        raise OSError(errno.ENOSPC, f"it is {excess:,} bytes short of room; {advice}")
    for item in victims:
        evict(layout, item)


def drafted(layout: Layout, name: str) -> int:
    """How many bytes of this entry some process has downloaded so far."""
    try:
        return (layout.drafts / name / DATA).stat().st_size
    except FileNotFoundError:
        return 0
