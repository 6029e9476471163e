"""The same seeded calls on gcsfs and on `tffs.register("gs")` give the same results and effects.

The calls leave out what docs/migration.md lists as different, which test_switching.py covers.
"""

import random
from datetime import datetime
from pathlib import Path

import pytest
from gcsfs.core import GCSFileSystem

from tffs.filesystem.gcs_only import GcsFileSystem

FILES = ["top.html", "d/a.txt", "d/b", "d/sub/c.json", "d/sub/deep/é f", "e/a.txt", "marked/x.csv"]
MARKERS = ["marked/", "hollow/", "d/sub/"]
FOLDERS = ["d", "d/sub", "e", "marked", "hollow"]
MISSING = ["new", "new/inner.txt", "d/new.png"]
PATTERNS = ["*", "d/*", "*/a.txt", "d/**", "**/*.txt", "d/?", "[de]/*.txt", "d/s*/*", "**", "zz*"]
# They differ between any two uploads, so only their types are compared.
VOLATILE = {"id", "etag", "selfLink", "mediaLink", "generation", "updated", "mtime", "ctime"}
VOLATILE |= {"timeCreated", "timeFinalized", "timeStorageClassUpdated"}
KEPT = ("contentType", "metadata", "cacheControl", "contentEncoding", "contentLanguage")
ATTRIBUTES = "path bucket key mode size loc content_type metadata fixed_key_metadata generation"
ATTRIBUTES += " full_name autocommit acl kms_key_name if_generation_match details closed"


def read_through(fs, path):
    with fs.open(path) as file:
        seen = [file.read(2), file.readline(), file.readuntil(b"o"), file.seek(-2, 2), file.read()]
        return seen, file.url(), {name: getattr(file, name) for name in ATTRIBUTES.split()}


def write_through(fs, path, mode, settings, later):
    with fs.open(path, mode, **settings) as file:
        for name, value in later.items():
            setattr(file, name, value)
        count = file.write(b"written\n")
        seen = [count, file.tell(), file.content_type, file.metadata, file.fixed_key_metadata]
    return seen, file.generation == fs.info(path)["generation"]


def get_into_a_file(fs, path, local):
    fs.get_file(path, str(local / "got"))
    return (local / "got").read_bytes()


def choose_call(rng, names):
    """A method's name or a function, then its arguments. `B/` is the bucket and `L/` a folder."""
    pick = rng.choice
    files = [name for name in names if not name.endswith("/")] or ["new"]
    folders = sorted({name.rpartition("/")[0] for name in names if "/" in name}) or ["hollow"]
    absent = [it for it in [*MISSING, *FOLDERS] if not any(n.startswith(it) for n in names)]
    absent = [it for it in absent if not any(it.startswith(n + "/") for n in files)]
    file, other, folder = (f"B/{it}" for it in (pick(files), pick(files), pick(folders)))
    missing, fresh = f"B/{pick(absent or ['nothing'])}", f"B/n{rng.randrange(10**6)}"
    fresh += pick(["", ".txt", "/in.json"])
    slash, flag, depth = pick(["", "/"]), rng.random() < 0.5, pick([None, None, 1, 2])
    pattern, anything = f"B/{pick(PATTERNS)}", pick([file, folder, folder + "/", missing, "B"])
    source = pick([file, folder + slash, missing, pattern, [file, other]])
    start, end = pick([None, 0, 2, -3]), pick([None, 5, -1, 100])
    settings = pick(
        [
            *({}, {}, {"content_type": "a/b"}, {"metadata": {"k": "v"}}),
            {"fixed_key_metadata": {"cache_control": "no-cache", "content_language": "cy"}},
        ]
    )
    later = pick([{}, {}, {"metadata": {"set": "later"}}, {"content_type": "text/later"}])
    attributes = [{"k": "w"}, {"k": None}, {} if "metadata" in settings else settings]
    return pick(
        [
            *((name, [anything], {}) for name in ("info", "exists", "isfile", "isdir", "size")),
            ("sizes", [[file, other]], {}),
            ("checksum", [missing], {}),
            ("modified", [pick([file, missing])], {}),
            ("created", [file], {}),
            ("ls", [anything, flag], {}),
            ("ls", [folder], {"prefix": pick(["a", "s", "zz"])}),
            ("ls", [folder], {"max_results": 1}),
            ("listdir", [anything], {}),
            ("find", [anything, flag], {"maxdepth": depth}),
            ("find", [folder], {"prefix": pick(["a", "s", "sub/d", "zz"]), "withdirs": flag}),
            ("find", [anything], {"detail": True}),
            ("walk", [pick([file, folder, missing, "B"])], {"maxdepth": depth, "topdown": flag}),
            ("du", [anything], {"total": flag, "maxdepth": depth}),
            ("glob", [pick([pattern, pattern, anything])], {"maxdepth": depth}),
            ("expand_path", [pick([pattern, anything]), flag], {"maxdepth": depth}),
            ("cat_file", [pick([file, missing, folder]), start, end], {}),
            ("cat_file", [folder + "/"], {}),
            ("cat", [pick([file, missing])], {}),
            ("cat", [[file, missing]], {"on_error": pick(["raise", "omit", "return"])}),
            ("cat", [pick(["B/*/a.txt", "B/**/a.txt", "B/zz*"])], {}),
            ("cat_ranges", [[file, other, missing], [0, 1, 0], [3, 4, 1]], {}),
            *((name, [file, 4], {}) for name in ("head", "tail")),
            ("read_block", [file, 1, 5, pick([None, b"\n"])], {}),
            ("read_text", [pick([file, missing]), "utf-8"], {}),
            (read_through, [file], {}),
            (get_into_a_file, [file, "L"], {}),
            ("url", [file], {}),
            ("split_path", [anything], {}),
            ("getxattr", [file, "k"], {}),
            ("setxattrs", [pick([file, missing])], pick(attributes)),
            (write_through, [pick([file, fresh]), pick(["wb", "xb"]), settings, later], {}),
            ("write_text", [fresh, "text\nlines\n"], {}),
            ("pipe_file", [pick([file, fresh]), b"piped on\n"], settings),
            ("pipe_file", [pick([file, fresh]), b"created\n"], {"mode": "create"}),
            ("pipe", [{fresh: b"one of two\n", file: b"the other\n"}], {}),
            ("touch", [pick([fresh + "-dir/", folder + "/"])], {}),
            ("put_file", ["L/in/page.html", pick([file, fresh])], settings),
            ("put", ["L/in" + slash, pick([folder, fresh, fresh + "/"]), flag], {}),
            ("put", [pick(["L/in/page.html", "L/in/*.html"]), pick([folder, fresh + "/"])], {}),
            ("get", [source, "L/out" + pick(["", "/"]), flag], {"maxdepth": depth}),
            ("copy", [source, fresh + pick(["", "/"]), flag], {"maxdepth": depth}),
            ("copy", [[file, missing], fresh + "/"], {"on_error": "ignore"}),
            ("cp_file", [pick([file, missing]), fresh], {}),
            ("mv", [pick([file, folder + slash, missing]), fresh + pick(["", "/"]), flag], {}),
            ("mv_file", [pick([file, missing]), fresh], {}),
            ("merge", [fresh, [file, other]], {}),
            ("rm", [pick([file, folder + slash, missing, [file, missing], "B/d/*"]), flag], {}),
            ("rm_file", [pick([file, missing, folder + slash])], {}),
            *((name, [pick([folder, fresh])], {}) for name in ("mkdir", "makedirs", "rmdir")),
        ]
    )


class Side:
    """One library, with a bucket and a local folder of its own."""

    def __init__(self, kind, gcs, folder):
        self.gcs, self.bucket, self.local = gcs, folder.name, folder
        self.fs = kind(token="anon", endpoint_url=gcs.url, use_listings_cache=False)
        gcs.create_bucket(self.bucket)
        for name in FILES:
            gcs.put(self.bucket, name, f"line one\nof {name}\n".encode(), metadata={"k": name})
        for name in MARKERS:
            gcs.put(self.bucket, name, b"")
        for name in ("page.html", "data.bin", "sub/notes.txt"):
            (path := folder / "in" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"local\nfile {name}\n")
        (folder / "in/empty").mkdir()

    def place(self, value):
        if isinstance(value, list):
            return [self.place(each) for each in value]
        if isinstance(value, dict):
            return {self.place(key): each for key, each in value.items()}
        if value == "L":
            return self.local
        if isinstance(value, str) and value.partition("/")[0] in ("B", "L"):
            return (self.bucket if value[0] == "B" else str(self.local)) + value[1:]
        return value

    def plain(self, value):
        if isinstance(value, dict):
            if value.get("type") == "file":
                value = {"contentType": "application/octet-stream"} | value
            return {
                self.plain(key): type(each) if key in VOLATILE else self.plain(each)
                for key, each in value.items()
            }
        if isinstance(value, str):
            return value.replace(self.bucket, "B")
        if isinstance(value, Exception):
            kinds = (FileNotFoundError, FileExistsError, KeyError, ValueError, OSError)
            return next((kind for kind in kinds if isinstance(value, kind)), type(value))
        if isinstance(value, datetime):
            return value.tzinfo
        is_sequence = isinstance(value, list | tuple) or hasattr(value, "__next__")
        return [self.plain(each) for each in value] if is_sequence else value

    def run(self, method, arguments, keywords):
        arguments = [self.place(each) for each in arguments]
        try:
            if callable(method):
                return self.plain(method(self.fs, *arguments))
            result = self.plain(getattr(self.fs, method)(*arguments, **keywords))
        except Exception as error:
            return self.plain(error)
        # gcsfs returns whatever its last request did.
        return (
            None
            if method.startswith(("pipe", "put", "get", "rm")) and "attr" not in method
            else result
        )

    def state(self):
        objects = {}
        for name in self.gcs.names(self.bucket):
            resource = self.gcs.stat(self.bucket, name)
            # tffs keeps its ledger there, and GCS serves an object with no type as this one.
            resource["metadata"] = resource.get("metadata", {})
            resource["metadata"].pop("tffs-ledger", None)
            resource.setdefault("contentType", "application/octet-stream")
            objects[name] = self.gcs.get(self.bucket, name), [resource.get(it) for it in KEPT]
        files = [path for path in Path(self.local).rglob("*") if path.is_file()]
        return objects, {str(it.relative_to(self.local)): it.read_bytes() for it in files}


@pytest.fixture
def sides(gcs, tmp_path):
    return Side(GCSFileSystem, gcs, tmp_path / "theirs"), Side(
        GcsFileSystem, gcs, tmp_path / "tffs-own"
    )


def assert_alike(sides, *call):
    theirs, ours = sides
    assert ours.run(*call) == theirs.run(*call), call
    assert ours.state() == theirs.state(), call


@pytest.mark.parametrize("seed", range(6))
def test_seeded_calls(gcs, sides, seed):
    rng = random.Random(seed)
    for _ in range(50):
        assert_alike(sides, *choose_call(rng, gcs.names(sides[0].bucket)))
