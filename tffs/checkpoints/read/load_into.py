"""`Checkpoint.load_into`: matching a model's entries to a checkpoint's, before changing any."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from tffs.checkpoints.arrays import destinations
from tffs.checkpoints.formats.index import Index, Record, quoted
from tffs.checkpoints.names import listed
from tffs.checkpoints.read.jobs import Job
from tffs.checkpoints.read.pipeline import fill_tagged
from tffs.checkpoints.read.targets.prefixes import infer_prefixes
from tffs.checkpoints.read.progress import ProgressArgument, reporting
from tffs.errors import InvalidArgumentError


@dataclass(frozen=True, slots=True)
class LoadReport:
    """What `Checkpoint.load_into` left alone."""

    missing: tuple[str, ...]
    """The target's entries that the checkpoint has no values for."""
    unexpected: tuple[str, ...]
    """The checkpoint's tensors that the target has no place for."""


def fill(
    index: Index, target: Any, *, strict: bool, prefix: str | None, progress: ProgressArgument
) -> LoadReport:
    entries = _entries_of(index.url, target)
    if prefix is None:
        strip, add = infer_prefixes(index.url, index.records, entries)
    else:
        strip, add = prefix, ""
    offered = {
        add + name.removeprefix(strip): record
        for name, record in index.records.items()
        if name.startswith(strip)
    }
    # safetensors' `save_model` keeps one name of a tied weight, and notes the others as metadata.
    aliases = {
        add + name.removeprefix(strip): index.records[kept]
        for name, kept in index.metadata.items()
        if index.format == "safetensors" and kept in index.records
    }
    ties: defaultdict[Hashable, list[str]] = defaultdict(list)
    for name, entry in entries.items():
        ties[destinations.identity(entry)].append(name)

    jobs, missing, faults = [], [], []
    available = aliases | offered
    for names in ties.values():
        present = [name for name in names if name in available]
        faults += [
            fault for name in present if (fault := _fault(name, entries[name], available[name]))
        ]
        if present:
            jobs.append(Job(available[present[-1]], tag=entries[present[-1]]))
        else:
            missing += names
    is_optional = _optional_names(target)
    unexpected = [
        record.name
        for name, record in offered.items()
        if name not in entries and not record.unreadable and not is_optional(name)
    ]

    problems = [*faults[:8], *[f"{len(faults) - 8:,} more do not fit"] * (len(faults) > 8)]
    if strict and missing:
        problems.append(f"missing from the checkpoint: {listed(missing)}")
    if strict and unexpected:
        problems.append(f"unexpected in the checkpoint: {listed(unexpected)}")
    if problems:
        hint = "" if faults else " (strict=False loads the rest)"
        raise InvalidArgumentError(index.url, f"nothing was loaded: {'; '.join(problems)}{hint}")

    with reporting(progress, "Loading", sum(job.nbytes for job in jobs)) as report:
        fill_tagged(index.url, jobs, report)
    outside = [name for name in index.records if not name.startswith(strip)]
    return LoadReport(tuple(missing), (*unexpected, *outside))


def _entries_of(url: str, target: Any) -> dict[str, Any]:
    if hasattr(target, "state_dict"):
        state = target.state_dict(keep_vars=True).items()
        return {name: value for name, value in state if destinations.is_torch_tensor(value)}
    if not isinstance(target, Mapping):
        raise InvalidArgumentError(
            url,
            f"load_into fills a torch module or a dict of arrays, not a {type(target).__name__}",
        )
    entries: dict[str, Any] = {}
    for key, value in target.items():
        if isinstance(value, Mapping):
            entries |= {f"{key}.{name}": item for name, item in _entries_of(url, value).items()}
        else:
            entries[str(key)] = value
    return entries


def _fault(name: str, entry: Any, record: Record) -> str:
    if reason := record.unreadable:
        return f"{quoted(name)} cannot be read: {reason}"
    if reason := destinations.obstacle(entry, record.dtype):
        return f"{quoted(name)} {reason}"
    if tuple(entry.shape) != record.shape:
        return (
            f"{quoted(name)} is misshapen: the checkpoint has shape {record.shape} "
            f"and the target {tuple(entry.shape)}"
        )
    return ""


def _optional_names(target: Any) -> Callable[[str], bool]:
    """A test for the names that a module computes for itself, though older versions saved them."""
    buffers = getattr(target, "named_buffers", None)
    computed = {name for name, _ in buffers(remove_duplicate=False)} if buffers else set()
    # transformers' models list theirs as patterns.
    patterns = {
        pattern
        for module in (target.modules() if buffers else ())
        for pattern in getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ()
    }
    return lambda name: name in computed or any(re.search(each, name) for each in patterns)
