"""Parquet and zarr through their own libraries, over tffs and over gcsfs.

python -m benchmarks.datasets [parquet] [zarr]
"""

import os
from pathlib import Path

import numpy as np

from benchmarks.harness import (
    Clock,
    Contender,
    by_library,
    compare,
    endpoint_options,
    filesystem_maker,
    reading_server,
    run_rows,
    verdict,
)

COLUMNS = ["c7", "c31"]


def read_columns(clock: Clock, library: str, total: int) -> None:
    import pandas  # noqa: F401  pyarrow would import it inside the clock.
    import pyarrow.dataset
    import pyarrow.parquet

    make = filesystem_maker(library)
    with clock:
        table = pyarrow.parquet.read_table("bucket/t.parquet", columns=COLUMNS, filesystem=make())
    assert sum(int(column.to_numpy().sum()) for column in table.columns) == total


def read_array(clock: Clock, library: str, total: int) -> None:
    from zarr import open_array

    filesystem_maker(library)
    options = endpoint_options()
    url = {"tffs": "tffs", "gcsfs": "gs"}[library] + "://bucket/a.zarr"
    with clock:
        values = open_array(url, mode="r", storage_options=options)[:]
    assert values.sum() == total


def race(title: str, work: Contender, scratch: Path, total: int, limit: float = 1) -> None:
    os.sync()
    contenders = by_library(work, "tffs", "gcsfs")
    with reading_server(scratch, "cloud") as url:
        ours, theirs = compare(title, contenders, url, total=total).values()
    verdict("tffs / gcsfs", ours.seconds / theirs.seconds, limit)


def parquet(scratch: Path) -> None:
    import pyarrow.parquet

    values = np.random.default_rng(0).integers(-(1 << 62), 1 << 62, (50, 1_250_000))
    table = pyarrow.table({f"c{number}": column for number, column in enumerate(values)})
    (scratch / "bucket").mkdir()
    layout = {"row_group_size": 125_000, "use_dictionary": False}
    pyarrow.parquet.write_table(table, scratch / "bucket/t.parquet", **layout)
    total = sum(int(table[name].to_numpy().sum()) for name in COLUMNS)
    race("2 of 50 columns of a 500 MB Parquet file in 10 row groups", read_columns, scratch, total)


def zarr(scratch: Path) -> None:
    from zarr import create_array

    values = np.random.default_rng(0).integers(0, 1 << 31, (1000, 1 << 15))
    create_array(scratch / "bucket/a.zarr", data=values, chunks=(1, 1 << 15))
    race("a zarr array of 1,000 chunks of 256 KiB", read_array, scratch, int(values.sum()), 0.9)


if __name__ == "__main__":
    run_rows(parquet, zarr)
