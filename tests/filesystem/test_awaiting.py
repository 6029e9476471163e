import asyncio
import pickle

import fsspec
import pytest
from tffs_emulator import Fault

from tests.support import eventually


def test_the_async_methods_do_what_the_plain_ones_do(root):
    fs = pickle.loads(pickle.dumps(fsspec.filesystem("tffs", asynchronous=True)))
    assert fs.async_impl and not fsspec.filesystem("tffs").async_impl
    top = fs._strip_protocol(root)

    async def work():
        await asyncio.gather(*(fs._pipe_file(f"{top}/a/{n}", b"%d" % n) for n in range(80)))
        assert await fs._cat_file(f"{top}/a/42", start=1) == b"2"
        assert (await fs._info(f"{top}/a/7"))["size"] == 1
        assert [level async for level in fs._walk(top)] == list(fs.walk(top))
        await fs._rm(f"{top}/a", recursive=True)
        with pytest.raises(FileNotFoundError):
            await fs._cat_file(f"{top}/a/7")

    asyncio.run(work())


def test_a_cancelled_call_stops_its_transfer(gcs):
    gcs.put("bucket", "f", b"data")
    gcs.inject(Fault("stall", call="download"))
    fs = fsspec.filesystem("tffs", asynchronous=True, idle_timeout=3600)

    async def work():
        call = asyncio.create_task(fs._cat_file("bucket/f"))
        while not gcs.faults_fired:
            await asyncio.sleep(0.02)
        call.cancel()
        with pytest.raises(asyncio.CancelledError):
            await call

    asyncio.run(work())
    eventually(lambda: not fs._callers._workers)
