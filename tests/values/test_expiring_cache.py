import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tffs.cache.expiring_lru import ExpiringLRUCache
from tffs.runtime.counters import Counters


def make(age, entries, now=(0,)):
    return ExpiringLRUCache(age, entries, Counters(), lambda: now[0])


def test_an_age_of_zero_stores_nothing():
    cache = make(0, 4)
    cache.insert("a", 1)
    assert cache.lookup("a") is None
    assert [cache.lookup_or_compute("a", lambda n=n: n) for n in (0, 1)] == [0, 1]


def test_an_entry_is_valid_up_to_its_age_which_only_an_insert_restarts():
    now = [1]
    cache = make(1, 0, now)

    def at(time):
        now[0] = time
        return cache.lookup("a")

    cache.insert("a", 41)
    assert at(2) == 41
    cache.insert("a", 42)
    assert [at(3), at(4)] == [42, None]
    cache.insert("a", 43)
    assert [at(4), at(5), at(6)] == [43, 43, None]


def test_the_least_recently_used_entry_goes():
    cache = make(1, 4)
    for key in "abcde":
        cache.insert(key, key)
    assert [cache.lookup(key) for key in "abcde"] == [None, *"bcde"]


def test_a_miss_computes():
    cache, counter = make(2, 4), itertools.count()
    values = [cache.lookup_or_compute(key, counter.__next__) for key in "aabcdebcda"]
    assert values == [0, 0, 1, 2, 3, 4, 1, 2, 3, 5]


def test_a_failure_is_not_stored():
    cache = make(2, 4)
    with pytest.raises(ZeroDivisionError):
        cache.lookup_or_compute("a", lambda: 1 / 0)
    assert cache.lookup_or_compute("a", lambda: 7) == 7


def test_delete_says_whether_the_key_was_held_and_clear_drops_all():
    now = [0]
    cache = make(1, 4, now)
    for key in "abc":
        cache.insert(key, 1)
    assert [cache.delete("a"), cache.lookup("a"), cache.delete("a")] == [True, None, False]
    now[0] = 9
    assert cache.delete("b")
    cache.insert("d", 1)
    cache.clear()
    assert cache.lookup("d") is None


def test_one_slow_key_is_computed_once_and_stalls_no_other():
    cache, counter, release = make(9, 0), itertools.count(), threading.Event()

    def slow():
        release.wait(10)
        return next(counter)

    with ThreadPoolExecutor(4) as pool:
        waiting = [pool.submit(cache.lookup_or_compute, "slow", slow) for _ in range(4)]
        assert cache.lookup_or_compute("quick", lambda: "done") == "done"
        assert not any(future.done() for future in waiting)
        release.set()
    assert [future.result() for future in waiting] == [0] * 4


def test_a_value_invalidated_while_it_was_computed_is_not_stored():
    cache = make(9, 0)
    assert cache.lookup_or_compute("a", lambda: cache.delete("a") or "old") == "old"
    assert cache.lookup("a") is None
