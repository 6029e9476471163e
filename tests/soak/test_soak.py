import io
import subprocess
import sys
from pathlib import Path

import pytest

from tests.soak.contents import count_records, record


@pytest.mark.heavy
def test_a_short_soak_passes():
    command = [sys.executable, "-m", "tests.soak", "--seconds", "15"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.stdout.endswith("passed\n"), done.stdout + done.stderr


@pytest.mark.parametrize("numbers", [(0, 1, 1), (0, 2), (1, 0)])
def test_the_check_finds_a_record_that_is_doubled_lost_or_out_of_order(numbers):
    with pytest.raises(AssertionError, match="belongs"):
        count_records(io.BytesIO(b"".join(record("a", number) for number in numbers)))


def test_the_check_finds_a_torn_record():
    log = record("a", 0) + record("b", 0) + record("a", 1)
    assert count_records(io.BytesIO(log)) == {"a": 2, "b": 1}
    with pytest.raises(AssertionError, match="garbled"):
        count_records(io.BytesIO(log[:-1]))
