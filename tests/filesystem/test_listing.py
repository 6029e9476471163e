import pickle
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import fsspec
import pytest
from tffs_emulator import Fault

from tests.support import ODD_NAMES, calls
from tffs import errors

TREE = ["a.txt", "b.csv", "run/1.txt", "run/deep/2.txt", "run2/3.txt", ".hidden"]


@pytest.fixture
def top(fs, root):
    fs.pipe({f"{root}/{name}": name.encode() for name in TREE})
    fs.mkdir(f"{root}/empty")
    return fs._strip_protocol(root)


def relative(top, names):
    return [name.removeprefix(top).lstrip("/") for name in names]


def test_ls_and_info(fs, top):
    listing = fs.ls(top, detail=True)
    assert relative(top, fs.ls(top)) == [".hidden", "a.txt", "b.csv", "empty", "run", "run2"]
    assert [entry["type"] for entry in listing] == ["file"] * 3 + ["directory"] * 3
    assert listing[1] == fs.info(f"{top}/a.txt")
    assert (fs.ls(f"{top}/a.txt"), fs.ls(f"{top}/empty/")) == ([f"{top}/a.txt"], [])
    assert fs.sizes([f"{top}/a.txt", f"{top}/run/1.txt"]) == [5, 9]
    for call in (fs.ls, fs.info, fs.du, fs.cat, fs.rm, fs.modified, fs.checksum):
        with pytest.raises(FileNotFoundError, match=f"{top}/missing"):
            call(f"{top}/missing")


def test_exists_isfile_and_isdir(fs, top):
    names = ["a.txt", "run", "empty", "ru", "a.txt/under"]
    assert [fs.exists(f"{top}/{name}") for name in names] == [True, True, True, False, False]
    assert [fs.isfile(f"{top}/{name}") for name in names] == [True, False, False, False, False]
    assert [fs.isdir(f"{top}/{name}") for name in names] == [False, True, True, False, False]


@pytest.mark.parametrize("arguments", [{}, {"withdirs": True}, {"maxdepth": 2, "withdirs": True}])
@pytest.mark.parametrize(
    "pattern",
    ["*", "**", "*.txt", "**/*.txt", "run*/*", "run/**", "*/", "r?n", "[ab].*", "[!a]*", "*/d*/*"],
)
def test_find_and_glob_agree_with_fsspecs_local_filesystem(fs, top, tmp_path, pattern, arguments):
    local, twin = fsspec.filesystem("file", auto_mkdir=True), str(tmp_path / "twin")
    local.pipe({f"{twin}/{name}": b"" for name in TREE})
    local.mkdir(f"{twin}/empty")
    assert relative(top, fs.find(top, **arguments)) == relative(twin, local.find(twin, **arguments))
    depth = {"maxdepth": arguments.get("maxdepth")}
    expected = relative(twin, local.glob(f"{twin}/{pattern}", **depth))
    assert relative(top, fs.glob(f"{top}/{pattern}", **depth)) == expected


def test_walk_can_be_pruned(fs, top):
    levels = []
    for folder, folders, files in fs.walk(top):
        levels.append((*relative(top, [folder]), list(folders), files))
        folders[:] = [name for name in folders if name not in ("deep", "run2", "empty")]
    assert levels == [
        ("", ["empty", "run", "run2"], [".hidden", "a.txt", "b.csv"]),
        ("run", ["deep"], ["1.txt"]),
    ]
    assert [level[0] for level in fs.walk(f"{top}/run", topdown=False)] == [
        f"{top}/run/deep",
        f"{top}/run",
    ]


def test_du_checksum_and_times(fs, top):
    assert fs.du(top) == sum(map(len, TREE))
    assert fs.du(f"{top}/run2", total=False) == {f"{top}/run2/3.txt": 10}
    before = fs.checksum(path := f"{top}/a.txt"), fs.ukey(path)
    assert (fs.checksum(path), fs.ukey(path)) == before
    fs.pipe(path, b"other")
    assert fs.checksum(path) != before[0] and fs.ukey(path) != before[1]
    for time in (fs.modified(path), fs.created(path)):
        assert abs(datetime.now(UTC) - time).total_seconds() < 600


def test_odd_names_survive_every_call(fs, root, tmp_path):
    top = fs._strip_protocol(root)
    contents = {f"{top}/in/{name}/{name}": name.encode() for name in ODD_NAMES}
    fs.pipe(contents)
    assert fs.cat(fs.find(f"{top}/in")) == fs.cat(f"{top}/in/*/*") == contents
    for name, data in contents.items():
        assert (fs.cat(name), fs.info(name)["name"], fs.ls(fs._parent(name))) == (
            data,
            name,
            [name],
        )
        with fs.open(name, "ab") as file:
            file.write(b"!")
    fs.get(f"{top}/in", str(tmp_path / "got"), recursive=True)
    fs.put(str(tmp_path / "got"), f"{top}/put", recursive=True)
    fs.cp(f"{top}/put", f"{top}/copied", recursive=True)
    fs.mv(f"{top}/copied", f"{top}/out")
    expected = {name.replace("/in/", "/out/", 1): data + b"!" for name, data in contents.items()}
    assert fs.cat(f"{top}/out", recursive=True) == expected
    fs.rm([f"{top}/out/a[1]", f"{top}/out/star*"], recursive=True)
    assert len(fs.ls(f"{top}/out")) == len(ODD_NAMES) - 2
    assert fs.exists(f"{top}/out/a1/a1")


def test_markers_and_implied_folders_are_both_directories(gcs, fs):
    for name in ("marked/", "marked/file", "implied/deep/file", "bare/", "both", "both/file"):
        gcs.put("bucket", name, b"")
    assert fs.ls("bucket/marked") == ["bucket/marked/file"]
    assert all(map(fs.isdir, ["bucket", "bucket/marked", "bucket/implied/deep", "bucket/bare"]))
    assert relative("bucket", fs.find("bucket")) == [
        "both",
        "both/file",
        "implied/deep/file",
        "marked/file",
    ]
    assert fs.isfile("bucket/both")
    assert (fs.ls(""), fs.exists("absent"), fs.exists("absent/key")) == (["bucket"], False, False)


def test_a_glob_sends_its_fixed_prefix(gcs, fs):
    gcs.put("bucket", "logs/2024-01/a.json", b"")
    assert fs.glob("bucket/logs/2024-*/a*") == ["bucket/logs/2024-01/a.json"]
    prefixes = [request.query["prefix"] for request in calls(gcs, "list")]
    assert prefixes == ["logs/2024-", "logs/2024-01/a"]


def test_a_listing_goes_through_every_page_even_empty_ones(gcs, fs):
    for number in range(2100):
        gcs.put("bucket", f"many/{number}", b"")
    gcs.inject(Fault("empty_page", skip=1))
    assert len(fs.ls("bucket/many")) == 2100
    gcs.inject(Fault("empty_page"))
    assert (fs.isdir("bucket/many"), gcs.faults_fired) == (True, 2)


@pytest.mark.parametrize(("status", "error"), [(403, PermissionError), (503, ConnectionError)])
def test_a_failure_is_never_taken_for_an_absence(gcs, status, error):
    fs = fsspec.filesystem("tffs", retry_timeout=0)
    gcs.inject(Fault("status", status=status, times=None))
    looks = [fs.exists, fs.lexists, fs.isfile, fs.isdir, fs.find, lambda path: list(fs.walk(path))]
    looks += [lambda path: fs.glob(path + "/*"), lambda path: fs.cat([path], on_error="omit")]
    for look in looks:
        with pytest.raises(error):
            look("bucket/key")


def test_instances_pickle_and_are_equal_across_threads(fs, top):
    with ThreadPoolExecutor(1) as pool:
        twin = pool.submit(pickle.loads, pickle.dumps(fs)).result()
    assert (twin, hash(twin), twin.__dask_tokenize__()) == (fs, hash(fs), fs.__dask_tokenize__())
    assert twin.cat(f"{top}/a.txt") == b"a.txt"
    assert fs != fsspec.filesystem("tffs", concurrency=3)


def test_urls_choose_the_backend(gcs, tmp_path):
    for url in ("tffs://bucket/dir/f", f"tffs://{tmp_path}/dir/f"):
        with fsspec.open(url, "w") as file:
            file.write(url)
    assert gcs.get("bucket", "dir/f") == b"tffs://bucket/dir/f"
    assert (tmp_path / "dir/f").read_text() == f"tffs://{tmp_path}/dir/f"


@pytest.mark.parametrize(
    "path", ["gs:///tmp", "gs:/bucket/f", "Bucket/f", "bucket/a\nb", "s3://b/f"]
)
def test_a_malformed_path_is_refused(gcs, fs, path):
    with pytest.raises((errors.InvalidArgumentError, errors.UnimplementedError)):
        fs.exists(path)
    assert not gcs.requests


def test_a_misspelt_keyword_is_refused(gcs, fs):
    with pytest.raises(ValueError, match="contenttype"):
        fs.open("bucket/f", "wb", contenttype="text/plain")
    with pytest.raises(ValueError, match="recursve"):
        fs.rm("bucket/f", recursve=True)
    with pytest.raises(ValueError, match="endpoint"):
        fsspec.filesystem("tffs", endpoint="http://127.0.0.1:9")
