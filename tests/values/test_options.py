import pytest

from tffs import errors
from tffs.options import MIB, read_options


def test_tensorflows_variables_set_the_caches_and_options_win(monkeypatch):
    monkeypatch.setenv("GCS_READ_CACHE_BLOCK_SIZE_MB", "2")
    monkeypatch.setenv("GCS_READ_CACHE_MAX_SIZE_MB", " 128 ")
    monkeypatch.setenv("GCS_READ_CACHE_MAX_STALENESS", "7")
    monkeypatch.setenv("GCS_STAT_CACHE_MAX_AGE", "5")
    monkeypatch.setenv("GCS_STAT_CACHE_MAX_ENTRIES", "9")
    monkeypatch.setenv("GCS_APPEND_MODE", "reupload")
    options = read_options({"stat_cache_max_age": 1})
    assert (options.cache_block_size, options.cache_max_size) == (2 * MIB, 128 * MIB)
    assert (options.cache_max_staleness, options.stat_cache_max_age) == (7, 1)
    assert (options.stat_cache_max_entries, options.append_mode) == (9, "reupload")


@pytest.mark.parametrize("value", ["lots", "-1", "nan", "1e30"])
@pytest.mark.parametrize(
    "name", ["GCS_READ_CACHE_MAX_SIZE_MB", "GCS_STAT_CACHE_MAX_AGE", "GCS_APPEND_MODE"]
)
def test_a_bad_variable_is_named(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(errors.InvalidArgumentError, match=name):
        read_options(None)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("cache_max_size", -1),
        ("cache_max_size", 1 << 60),
        ("cache_block_size", "4MB"),
        ("cache_max_staleness", float("inf")),
        ("stat_cache_max_age", -0.5),
        ("concurrency", 0),
        ("concurrency", True),
        ("endpoint_url", "ftp://host"),
        ("endpoint_url", "http://host:port"),
        ("append_close_waits", "no"),
        ("token", 7),
    ],
)
def test_a_bad_option_is_named(name, value):
    with pytest.raises(errors.InvalidArgumentError, match=name):
        read_options({name: value})


def test_an_unknown_option_suggests_the_near_one():
    with pytest.raises(errors.InvalidArgumentError, match=r"endpoint_ur: .*mean endpoint_url"):
        read_options({"endpoint_ur": "x"})


@pytest.mark.parametrize(
    "host", ["127.0.0.1:1", "http://127.0.0.1:1/", "http://127.0.0.1:1/storage/v1/"]
)
def test_the_emulator_host_is_taken_in_every_usual_form(monkeypatch, host):
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", host)
    options = read_options(None)
    assert (options.endpoint_url, options.token) == ("http://127.0.0.1:1", "anon")
