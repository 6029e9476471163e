import json
import logging
import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress

import pytest
from click.testing import CliRunner

import tffs
from tests.support import MIB, noise, run_python
from tffs.cli import main

COMMAND = [sys.executable, "-m", "tffs"]


def run(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


@pytest.fixture
def tree(fs, root):
    fs.pipe({f"{root}/d/a": b"1\n2\n3\n", f"{root}/d/sub/b": b"four"})
    return f"{root}/d"


def test_ls_stat_and_du(tree):
    assert run("ls", tree).stdout == f"{tree}/a\n{tree}/sub/\n"
    assert run("ls", "-r", tree).stdout == f"{tree}/a\n{tree}/sub/\n{tree}/sub/b\n"
    assert run("ls", "-l", f"{tree}/*/b").stdout.split()[::2] == ["4", f"{tree}/sub/b"]
    listed = json.loads(run("ls", "--json", tree).stdout)
    assert [(it["type"], it["size"]) for it in listed] == [("file", 6), ("directory", 0)]
    assert json.loads(run("stat", "--json", f"{tree}/a").stdout).items() >= listed[0].items()
    assert "size: 6\n" in run("stat", f"{tree}/a").stdout
    assert run("du", tree).stdout == f"10\t{tree}\n"
    assert json.loads(run("du", "--json", tree).stdout) == [{"name": tree, "size": 10, "files": 2}]


def test_cat_and_tail(tree, fs):
    assert run("cat", f"{tree}/a", f"{tree}/sub/*").stdout == "1\n2\n3\nfour"
    tails = [run("tail", *it, f"{tree}/a").stdout for it in ([], ["-n2"], ["-n0"], ["-c3"])]
    assert tails == ["1\n2\n3\n", "2\n3\n", "", "\n3\n"]
    fs.pipe(f"{tree}/long", b"first\n" + b"x" * MIB + b"\nlast")
    assert run("tail", "-n2", f"{tree}/long").stdout == "x" * MIB + "\nlast"


def test_cp_mv_and_rm(tree, root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("local")
    assert "add -r" in run("cp", tree, "local", status=1).stderr
    assert len(json.loads(run("cp", "-r", "--json", tree + "/", "local").stdout)) == 2
    assert (tmp_path / "local/d/sub/b").read_text() == "four"
    assert "exists" in run("cp", "-n", "local/d/sub/b", f"{tree}/a", status=1).stderr
    run("mv", "local/d/a", "local/d/sub", f"{root}/moved")
    assert (os.listdir("local/d"), run("cat", f"{root}/moved/sub/b").stdout) == ([], "four")
    run("rm", tree, status=1)
    assert len(json.loads(run("rm", "-r", "--json", tree).stdout)) == 4
    assert run("ls", root).stdout == f"{root}/moved/\n"


def test_gc_removes_only_old_temporaries(tree, fs):
    fs.pipe(temporary := f"{tree}/sub/.tffs-tmp-{'0' * 32}", b"left")
    fs.pipe(f"{tree}/.tffs-tmp-notes", b"a user's")
    assert run("gc", tree).stdout == "deleted 0 files, 0 bytes\n"
    assert run("gc", "--min-age", "0s", "-n", tree).stdout.startswith(temporary)
    assert fs.exists(temporary)
    assert [it["name"] for it in json.loads(run("gc", "--min-age=0", "--json", tree).stdout)] == [
        temporary
    ]
    assert (fs.exists(temporary), len(fs.find(tree))) == (False, 3)
    assert "'soon' is not a time" in run("gc", "--min-age", "soon", tree, status=2).stderr


@pytest.mark.parametrize("command", ["ls", "stat", "du", "cat", "tail", "rm", "gc", "inspect"])
def test_an_error_is_one_line_that_names_the_path(root, command):
    result = run(command, f"{root}/missing", status=1)
    assert (result.stdout, result.stderr.count("\n")) == ("", 1)
    assert f"{root}/missing" in result.stderr


def test_a_name_cannot_command_the_terminal(root, fs):
    fs.touch(f"{root}/a\x1b]0;title\x07")
    for output in (run("ls", root).stdout, run("cat", f"{root}/\x1b[2Jb", status=1).stderr):
        assert "\\x1b" in output and "\x1b" not in output


def test_a_terminal_gets_a_progress_bar(gcs, tmp_path):
    gcs.put("bucket", "f", noise(MIB))
    ours, theirs = pty.openpty()
    subprocess.run(["stty", "cols", "80", "rows", "24"], stdin=theirs, check=True)
    subprocess.run([*COMMAND, "cp", "gs://bucket/f", tmp_path], stderr=theirs, check=True)
    assert b"Copying" in os.read(ours, 4096)
    assert run("cp", "gs://bucket/f", tmp_path).stderr == ""


def test_a_closed_pipe_ends_cat_quietly(gcs):
    gcs.put("bucket", "f", bytes(20 * MIB))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, "cat", "gs://bucket/f"], **pipes) as cat:
        cat.stdout.read(1)
        cat.stdout.close()
        assert cat.stderr.read() == b""


def test_tail_follows_pythons_logging(root):
    logger = logging.Logger("training")
    with tffs.open(f"{root}/log", "a") as stream:
        logger.addHandler(logging.StreamHandler(stream))
        logger.warning("step 0")
        stream.sync()
        with subprocess.Popen(
            [*COMMAND, "tail", "-f", f"{root}/log"], stdout=subprocess.PIPE
        ) as tail:
            try:
                for step in range(3):
                    assert tail.stdout.readline() == b"step %d\n" % step
                    logger.warning("step %d", step + 1)
            finally:
                tail.send_signal(signal.SIGINT)
                with suppress(subprocess.TimeoutExpired):
                    tail.wait(5)
                tail.kill()


def test_importing_tffs_imports_nothing_heavy():
    loaded = run_python("import sys, tffs; print(*sys.modules)").split()
    heavy = {"fsspec", "numpy", "google.auth", "google.cloud.storage", "requests", "torch", "click"}
    assert heavy.isdisjoint(loaded) and "tffs" in loaded
