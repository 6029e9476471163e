import pytest
from tffs_emulator import Fault

from tests.emulator.fuzz_cases import Case
from tests.emulator.fuzz_requests import Finding, Round, fuzz


def test_a_short_run_finds_nothing():
    assert {200, 400, 404} <= fuzz(0, rounds=10).keys()


def test_the_cases_are_valid_before_they_are_damaged(api):
    for index in range(len(Round(api).cases)):
        current = Round(api)
        case = current.cases[index]
        is_absent = case.path.endswith("/other")
        assert current.attempt(case) in ([404] if is_absent else [200, 201, 204, 206, 308]), case


def test_a_server_error_or_a_change_beside_a_refusal_is_a_finding(emulator, api):
    current = Round(api)
    emulator.inject(Fault("status", status=500))
    with pytest.raises(Finding, match="status 500"):
        current.attempt(Case("GET", "/bucket/a"))
    emulator.put("bucket", "a", b"changed")
    with pytest.raises(Finding, match="changed"):
        current.attempt(Case("GET", "/bucket/absent"))
