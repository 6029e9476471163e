import io
import os

import pytest
from fsspec.callbacks import Callback
from tffs_emulator import Fault

from tests.support import MIB, calls, downloaded, noise
from tffs import errors


def contents(fs, folder):
    start = len(fs._strip_protocol(folder)) + 1
    return {name[start:]: fs.cat_file(name) for name in fs.find(folder)}


@pytest.fixture(params=["to posix", "to gcs"])
def elsewhere(request, gcs, tmp_path):
    gcs.create_bucket("other")
    return str(tmp_path / "elsewhere") if request.param == "to posix" else "other/elsewhere"


def test_ranges_mean_what_slices_do(fs, root):
    fs.pipe(path := f"{root}/f", data := noise(5 * MIB))
    spans = [
        (None, None),
        (5, 9),
        (-7, None),
        (3, -3),
        (-9, -2),
        (9, 5),
        (6 * MIB, None),
        (-9 * MIB, 4),
    ]
    expected = [data[start:end] for start, end in spans]
    assert [fs.cat_file(path, *span) for span in spans] == expected
    assert fs.cat_ranges([path] * len(spans), *map(list, zip(*spans, strict=True))) == expected
    assert (fs.head(path, 3), fs.tail(path, 3), fs.tail(path, 0)) == (data[:3], data[-3:], b"")


def test_errors_are_raised_returned_or_omitted(fs, root):
    fs.pipe(f"{root}/f", b"data")
    both = fs._strip_protocol([f"{root}/f", f"{root}/missing"])
    assert fs.cat(both, on_error="omit") == {both[0]: b"data"}
    assert isinstance(fs.cat(both, on_error="return")[both[1]], FileNotFoundError)
    assert [type(it) for it in fs.cat_ranges(both, 0, 2)] == [bytes, errors.NotFoundError]
    for call in (lambda: fs.cat(both), lambda: fs.cat_ranges(both, 0, 2, on_error="raise")):
        with pytest.raises(FileNotFoundError):
            call()


def test_near_ranges_share_a_request(gcs, fs):
    gcs.put("bucket", "f", bytes(MIB))
    starts = list(range(0, MIB, 1024))
    assert len(fs.cat_ranges(["bucket/f"] * 1024, starts, [start + 8 for start in starts])) == 1024
    assert len(gcs.requests) == 2


def test_trees_are_copied_and_moved_between_any_backends(fs, root, elsewhere):
    tree = {"a": b"a", "empty file": b"", "sub/big": noise(20 * MIB)}
    fs.pipe({f"{root}/tree/{name}": data for name, data in tree.items()})
    fs.mkdir(f"{root}/tree/hollow")
    fs.cp(f"{root}/tree", f"{elsewhere}/copied", recursive=True)
    fs.mv(f"{root}/tree", f"{elsewhere}/moved")
    for name in ("copied", "moved"):
        assert contents(fs, f"{elsewhere}/{name}") == tree
        assert fs.isdir(f"{elsewhere}/{name}/hollow")
    assert not fs.exists(f"{root}/tree")


def test_copies_and_moves_in_gcs_are_server_side_and_keep_metadata(gcs, fs):
    gcs.put("bucket", "a", bytes(MIB), contentType="text/x", metadata={"k": "v"})
    fs.cp("bucket/a", "bucket/b")
    fs.mv("bucket/b", "bucket/c")
    info = fs.info("bucket/c")
    assert (info["contentType"], info["metadata"]) == ("text/x", {"k": "v"})
    assert (gcs.names("bucket"), downloaded(gcs), calls(gcs, "upload")) == (["a", "c"], 0, [])


def test_moves_that_would_lose_data_are_refused_or_do_nothing(fs, root):
    tree = {"d/x": b"1", "d/d/x": b"2", "e/x": b"3"}
    fs.pipe({f"{root}/{name}": data for name, data in tree.items()})
    fs.mv(f"{root}/d/x", f"{root}/d/x")
    fs.mv(f"{root}/d/x", f"{root}/d")
    for source, target, cause in [
        (f"{root}/d", f"{root}/d/inside", "into itself"),
        ([f"{root}/d/x", f"{root}/e/x"], f"{root}/f", "would land here"),
        (f"{root}/d/", root, "both a source and a target"),
    ]:
        with pytest.raises(errors.InvalidArgumentError, match=cause):
            fs.mv(source, target)
    with pytest.raises(errors.InvalidArgumentError, match="same file"):
        fs.cp(f"{root}/d/x", f"{root}/d/x")
    assert contents(fs, root) == tree


def test_a_move_whose_copy_fails_keeps_its_source(gcs, fs, tmp_path):
    (tmp_path / "f").write_bytes(b"local")
    gcs.put("bucket", "f", b"remote")
    gcs.inject(Fault("status", status=403, call="upload"))
    gcs.inject(Fault("corrupt", call="download"))
    with pytest.raises(PermissionError):
        fs.mv(str(tmp_path / "f"), "bucket/f")
    with pytest.raises(errors.DataLossError):
        fs.mv("bucket/f", str(tmp_path / "f"))
    assert ((tmp_path / "f").read_bytes(), gcs.get("bucket", "f")) == (b"local", b"remote")
    assert os.listdir(tmp_path) == ["f"]


@pytest.mark.parametrize(
    "name", ["../escape", "a/../../escape", "/escape", "a//b", "./b", "link/escape"]
)
def test_a_download_never_leaves_its_target(gcs, fs, tmp_path, name):
    (tmp_path / "target").mkdir()
    (tmp_path / "target/link").symlink_to(tmp_path)
    gcs.put("bucket", "dir/fine", b"")
    gcs.put("bucket", f"dir/{name}", b"x")
    for source in ("bucket/dir/", "bucket/dir/**"):
        with pytest.raises(errors.InvalidArgumentError, match="bucket/dir/"):
            fs.get(source, str(tmp_path / "target"), recursive=True)
    assert (os.listdir(tmp_path), os.listdir(tmp_path / "target")) == (["target"], ["link"])


def test_links_stay_links_on_disk_and_are_followed_to_gcs(gcs, fs, tmp_path):
    fs.pipe({f"{tmp_path}/outside/f": b"out", f"{tmp_path}/tree/f": b"in"})
    (tmp_path / "tree/to-folder").symlink_to(tmp_path / "outside")
    (tmp_path / "tree/to-file").symlink_to("f")
    fs.put(f"{tmp_path}/tree", "bucket/tree", recursive=True)
    assert contents(fs, "bucket/tree") == {"f": b"in", "to-file": b"in", "to-folder/f": b"out"}
    fs.cp(f"{tmp_path}/tree", f"{tmp_path}/copy", recursive=True)
    assert (tmp_path / "copy/to-folder").is_symlink() and (tmp_path / "copy/to-file").is_symlink()
    with pytest.raises(ValueError, match="link to a folder"):
        fs.mv(f"{tmp_path}/tree", "bucket/moved")
    fs.mv(f"{tmp_path}/copy/to-folder", f"{tmp_path}/renamed")
    fs.rm([f"{tmp_path}/copy", f"{tmp_path}/renamed"], recursive=True)
    assert (tmp_path / "outside/f").read_bytes() == b"out"
    (tmp_path / "outside/back").symlink_to(tmp_path / "tree")
    with pytest.raises(ValueError, match="folder that holds it"):
        fs.put(f"{tmp_path}/tree", "bucket/cycle", recursive=True)


def test_moving_a_link_to_a_file_along_with_the_file_keeps_both(gcs, fs, tmp_path):
    fs.pipe({f"{tmp_path}/tree/{number}": b"data" for number in range(100)})
    (tmp_path / "tree/latest").symlink_to("0")
    fs.mv(f"{tmp_path}/tree", "bucket/tree")
    assert (gcs.get("bucket", "tree/latest"), os.listdir(tmp_path)) == (b"data", [])


def test_removing_a_folder_spares_its_namesakes(fs, root):
    fs.pipe({f"{root}/{name}": b"" for name in ("run/a", "run/deep/b", "run2/c", "run.txt")})
    fs.mkdir(f"{root}/run/hollow")
    with pytest.raises(IsADirectoryError):
        fs.rm([f"{root}/run.txt", f"{root}/run"])
    with pytest.raises(OSError, match="not empty"):
        fs.rmdir(f"{root}/run")
    fs.rm(f"{root}/run", recursive=True)
    assert (list(contents(fs, root)), fs.exists(f"{root}/run")) == (["run.txt", "run2/c"], False)
    fs.rm(f"{root}/run*")
    assert list(contents(fs, root)) == ["run2/c"]


def test_making_folders(fs, root):
    fs.makedirs(f"{root}/a/b")
    fs.makedirs(f"{root}/a/b", exist_ok=True)
    fs.touch(f"{root}/file")
    assert fs.isdir(f"{root}/a/b")
    for make in (fs.mkdir, fs.makedirs):
        with pytest.raises(FileExistsError):
            make(f"{root}/a/b")
    with pytest.raises(FileExistsError):
        fs.makedirs(f"{root}/file", exist_ok=True)
    fs.rmdir(f"{root}/a/b")
    assert not fs.exists(f"{root}/a/b")


def test_only_mkdir_of_a_bare_name_creates_a_bucket(gcs, fs):
    for path in ("new", "new/folder"):
        with pytest.raises(FileNotFoundError):
            fs.makedirs(path, exist_ok=True)
    fs.mkdir("new")
    fs.touch("new/f")
    fs.rm("new", recursive=True)
    assert (fs.ls(""), fs.ls("new")) == (["bucket", "new"], [])
    fs.rmdir("new")
    assert fs.ls("") == ["bucket"]


def test_touch_empties_unless_told_not_to(fs, root):
    fs.pipe(path := f"{root}/f", b"data")
    before = fs.modified(path)
    fs.touch(path, truncate=False)
    assert (fs.cat(path), fs.modified(path) >= before) == (b"data", True)
    fs.touch(path)
    assert fs.cat(path) == b""


@pytest.mark.parametrize("count", [1, 33, 1100])
def test_any_number_of_sources_merge_and_stay(fs, root, count):
    parts = {f"{root}/parts/{number}": b"%d," % number for number in range(min(count, 40))}
    fs.pipe(parts)
    sources = [f"{root}/parts/{number % 40}" for number in range(count)]
    fs.merge(f"{root}/all", sources)
    assert fs.cat(f"{root}/all") == b"".join(parts[source] for source in sources)
    assert len(fs.find(root)) == len(parts) + 1


def test_a_merge_crosses_backends_and_leaves_no_temporary(gcs, fs, tmp_path):
    fs.pipe({"bucket/a": b"a", f"{tmp_path}/b": b"b"})
    fs.merge("bucket/a", ["bucket/a", f"{tmp_path}/b"])
    fs.merge("bucket/all", ["bucket/a"] * 70)
    assert (gcs.get("bucket", "all"), gcs.names("bucket")) == (b"ab" * 70, ["a", "all"])
    with pytest.raises(FileNotFoundError, match="missing"):
        fs.merge("bucket/all", ["bucket/a", "bucket/missing"])


def test_callbacks_count_files_and_bytes(fs, root, tmp_path):
    class Branching(Callback):
        def branched(self, source, target):
            branches.append(Callback())
            return branches[-1]

    branches = []
    fs.pipe({f"{root}/d/a": bytes(9 * MIB), f"{root}/d/b": b"12"})
    fs.get(f"{root}/d", str(tmp_path / "got"), recursive=True, callback=(files := Branching()))
    assert (files.size, files.value) == (2, 2)
    assert sorted((it.size, it.value) for it in branches) == [(2, 2), (9 * MIB, 9 * MIB)]
    fs.put_file(tmp_path / "got/a", f"{root}/c", callback=(single := Callback()))
    assert single.size == single.value == 9 * MIB
    fs.get_file(f"{root}/d/b", sink := io.BytesIO())
    assert sink.getvalue() == b"12"


def test_a_mapper_works(fs, root):
    mapper = fs.get_mapper(root)
    mapper.setitems({"a": b"1", "deep/b": b"2"})
    del mapper["a"]
    assert (dict(mapper), "a" in mapper, mapper.get("a")) == ({"deep/b": b"2"}, False, None)
