"""The `progress=` argument."""

from collections.abc import Iterator
from contextlib import contextmanager

from tffs.reads import Progress

ProgressArgument = bool | Progress | None
"""True for a bar on standard error, or a function to tell each further number of bytes done."""


@contextmanager
def reporting(progress: ProgressArgument, label: str, total: int) -> Iterator[Progress | None]:
    if progress is not True:
        yield progress or None
        return
    from tqdm import tqdm

    with tqdm(desc=label, total=total, unit="B", unit_scale=True) as bar:
        yield bar.update
