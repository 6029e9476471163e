"""pandas, DuckDB, zarr, xarray, dask and UPath."""

import pickle

import numpy as np
import pytest

import tffs
from tests.support import run_python

pytestmark = pytest.mark.heavy


@pytest.fixture
def frame():
    import pandas as pd

    return pd.DataFrame({"id": range(1000), "name": [f"é,{n % 7}" for n in range(1000)]})


@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz"])
def test_appending_to_a_csv_keeps_every_row(url, frame, name):
    import pandas as pd

    for turn in range(3):
        frame.to_csv(f"{url}/new/{name}", mode="a", header=turn == 0, index=False)
    assert pd.read_csv(f"{url}/new/{name}").equals(pd.concat([frame] * 3, ignore_index=True))


def test_pandas_parquet(url, frame):
    import pandas as pd

    frame.to_parquet(f"{url}/t.parquet")
    assert pd.read_parquet(f"{url}/t.parquet").equals(frame)
    frame.to_parquet(f"{url}/parts", partition_cols=["name"])
    assert sorted(pd.read_parquet(f"{url}/parts")["id"]) == list(range(1000))


@pytest.mark.parametrize("kind", ["parquet", "csv"])
def test_duckdb(url, fs, kind):
    import duckdb

    with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
        database.register_filesystem(fs)
        for part in (1, 2, 2):
            database.execute(f"COPY (FROM range(1000) AS t(n)) TO '{url}/{part}.{kind}'")
        assert database.sql(f"SELECT sum(n) FROM '{url}/*.{kind}'").fetchall() == [(999_000,)]


@pytest.mark.parametrize("layout", [{}, {"shards": (50, 50)}, {"zarr_format": 2}], ids=str)
def test_zarr(url, layout):
    import zarr

    values = np.arange(10_000.0).reshape(100, 100)
    values[60:] = 0
    array = zarr.create_array(f"{url}/z", shape=(100, 100), chunks=(25, 25), dtype="f8", **layout)
    array[:60] = values[:60]
    again = zarr.open_array(f"{url}/z", mode="r")
    assert np.array_equal(again[:], values)
    assert np.array_equal(again[30:40, 55:], values[30:40, 55:])
    zarr.open_group(f"{url}/z", mode="w").create_group("inner")
    assert list(zarr.open_group(f"{url}/z")) == ["inner"]


def test_xarray(url):
    import xarray as xr

    data = xr.Dataset({"heat": (("time", "x"), np.random.default_rng(0).random((6, 40)))})
    data.to_zarr(f"{url}/d.zarr", consolidated=False)
    data.to_zarr(f"{url}/d.zarr", append_dim="time", consolidated=False)
    found = xr.open_zarr(f"{url}/d.zarr", consolidated=False)
    assert found.identical(xr.concat([data, data], "time"))


def test_a_dask_cluster_writes_and_reads_parquet(gcs, frame):
    import dask.dataframe as dd
    from dask.distributed import Client

    cluster = {"n_workers": 2, "host": "127.0.0.1", "dashboard_address": None}
    with Client(processes=True, **cluster):
        dd.from_pandas(frame, npartitions=6).to_parquet("tffs://bucket/first")
        first = dd.read_parquet("tffs://bucket/first")
        first.assign(id=first["id"] * 2).to_parquet("tffs://bucket/second")
        assert dd.read_parquet("tffs://bucket/second")["id"].sum().compute() == 999_000
    assert sum(name.endswith(".parquet") for name in gcs.names("bucket")) >= 7


def test_upath(url):
    from upath import UPath

    base = UPath(url)
    file = base / "a b" / "notes[1].txt"
    assert (type(file).__name__, str(file)) == ("TffsPath", f"{url}/a b/notes[1].txt")
    assert (file.parent.parent, file.suffix) == (base, ".txt")
    assert str(file.relative_to(base)) == "a b/notes[1].txt"
    file.parent.mkdir(parents=True)
    file.write_text("one\n")
    with file.open("a") as log:
        log.write("two\n")
    assert pickle.loads(pickle.dumps(file)).read_text() == "one\ntwo\n"
    assert (file.stat().st_size, file.is_file(), file.parent.is_dir()) == (8, True, True)
    assert (list(base.iterdir()), list(base.rglob("*.txt"))) == ([file.parent], [file])
    moved = file.rename(file.with_name("moved"))
    with tffs.open(moved) as reader:
        assert (reader.read(), file.exists()) == (b"one\ntwo\n", False)
    moved.unlink()
    moved.parent.rmdir()
    assert not moved.parent.exists()


def test_upath_keeps_a_private_folder_private(tmp_path):
    from upath import UPath

    UPath(f"tffs://{tmp_path}/secret").mkdir(0o700)
    assert (tmp_path / "secret").stat().st_mode & 0o777 == 0o700


def test_upath_needs_no_import_of_ours(gcs):
    gcs.put("bucket", "a/f", b"data")
    code = "from upath import UPath; print(UPath('tffs://bucket/a/f').read_text())"
    assert run_python(code) == "data\n"
