"""From what a user typed (a file, a prefix or a folder) to the index of one checkpoint."""

import re

from tffs.checkpoints.formats.detection import read_index
from tffs.checkpoints.formats.index import Index
from tffs.checkpoints.formats.sources import Source, Sources, first_existing
from tffs.checkpoints.names import listed
from tffs.core import paths
from tffs.errors import (
    AbortedError,
    InvalidArgumentError,
    NotDirectoryError,
    NotFoundError,
)

_BUNDLE_COMPANION = re.compile(r"\.data-\d{5}-of-\d{5}$|\.meta$")
_SURELY_A_FILE = (".safetensors", ".json", ".index", ".pt", ".pth", ".bin", ".npy", ".npz")
_BESIDE = (".index", ".index.json")
_WITHIN = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "variables/variables.index",
    "checkpoint",
    ".metadata",
)
_SHARD_SUFFIX = re.compile(r"-(\d{5})-of-(\d{5})(\.\w+)?$")
_REOPENINGS = 5


def find_index(sources: Sources, url: str) -> Index:
    """A save may replace the index and delete its shards while we read them; then start again."""
    for _ in range(_REOPENINGS):
        source = _find_file(sources, url)
        if source is None:
            try:
                return _search_listing(sources, url)
            except (NotFoundError, AbortedError, InvalidArgumentError):
                # Between a single file and shards, a save can slip past both of their probes.
                sources.forget()
                if (source := _find_file(sources, url)) is None:
                    raise
        try:
            return read_index(sources, source)
        except (NotFoundError, AbortedError):
            if not _was_replaced(sources, source):
                raise
        sources.forget()
    raise AbortedError(url, "it was replaced every time it was being opened")


def _was_replaced(sources: Sources, source: Source) -> bool:
    try:
        with sources.backend.open_random_access(source.url) as now:
            return now.stat.version != source.file.stat.version
    except NotFoundError:
        return True


def _find_file(sources: Sources, url: str) -> Source | None:
    """Try the conventional names, which takes one round trip and no permission to list."""
    if paths.basename(url) == "saved_model.pb":
        url = paths.parent(url)
    beside = [_with_suffix(url, suffix) for suffix in _BESIDE]
    within = [paths.join(url, name) for name in _WITHIN]
    if paths.is_gcs(url) and not paths.split_gcs(url)[1]:
        return first_existing(sources, within)
    name = paths.basename(url)
    if (prefix := _BUNDLE_COMPANION.sub("", name)) != name:
        return first_existing(sources, [paths.join(paths.parent(url), f"{prefix}.index"), url])
    if not name.endswith(_SURELY_A_FILE):
        return first_existing(sources, [url, *beside, *within])
    return first_existing(sources, [url]) or first_existing(sources, [*beside, *within])


def _with_suffix(url: str, suffix: str) -> str:
    return paths.join(paths.parent(url), paths.basename(url) + suffix)


def _search_listing(sources: Sources, url: str) -> Index:
    name = paths.basename(url)
    if _BUNDLE_COMPANION.search(name):
        raise NotFoundError(url, "neither this file nor the .index beside it exists")
    names = [] if name.endswith(_SURELY_A_FILE) and paths.is_gcs(url) else _list(sources, url)
    if names:
        return _read_folder(sources, url, names)
    if not name.endswith(_SURELY_A_FILE) and paths.parent(url) != url:
        for sibling in _list(sources, paths.parent(url), prefix=f"{name}-00000-of-"):
            return read_index(sources, sources.at(paths.join(paths.parent(url), sibling)))
    raise NotFoundError(url, "there is no checkpoint file, prefix or folder of this name")


def _list(sources: Sources, folder: str, prefix: str = "") -> list[str]:
    try:
        found = list(sources.backend.list(folder, prefix=prefix))
    except (NotFoundError, NotDirectoryError):
        return []
    return sorted(paths.basename(stat.url) + "/" * stat.is_dir for stat in found)


def _read_folder(sources: Sources, folder: str, names: list[str]) -> Index:
    from tffs.checkpoints.formats import manifest, shard_index

    def at(name: str) -> Source:
        return sources.at(paths.join(folder, name))

    if steps := manifest.steps_among(names):
        return read_index(sources, at(manifest.file_name(steps[-1])))
    names = [name for name in names if not name.startswith("._")]  # macOS adds these to copies.
    for endings in (
        (".safetensors.index.json",),
        (".safetensors",),
        (".index.json", ".index"),
        (".pt", ".pth", ".bin", ".ckpt", ".npz", ".npy"),
    ):
        found = [name for name in names if name.endswith(endings)]
        if endings == (".safetensors",) and found:
            _require_every_shard(folder, found)
            return shard_index.merge_files(folder, sources, [at(name) for name in found])
        if len(found) == 1:
            return read_index(sources, at(found[0]))
        if found:
            raise InvalidArgumentError(
                folder, f"it holds several checkpoints; name one of {listed(found)}"
            )
    first_shards = [name for name in names if re.search(r"-00000-of-\d{5}$", name)]
    if len(first_shards) == 1 and not _BUNDLE_COMPANION.search(first_shards[0]):
        return read_index(sources, at(first_shards[0]))
    raise NotFoundError(folder, f"there is no checkpoint in this folder, which has {listed(names)}")


def _require_every_shard(folder: str, names: list[str]) -> None:
    numbers: dict[tuple[str, int], set[int]] = {}
    for name in names:
        if found := _SHARD_SUFFIX.search(name):
            numbers.setdefault((name[: found.start()], int(found[2])), set()).add(int(found[1]))
    for (stem, count), present in numbers.items():
        first = 0 if 0 in present else 1
        for number in sorted(set(range(first, first + count)) - present):
            name = f"{stem}-{number:05}-of-{count:05}.safetensors"
            raise NotFoundError(paths.join(folder, name), "this shard is missing")
