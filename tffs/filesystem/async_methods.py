"""fsspec's async methods, such as `await fs._cat_file(...)`, each on a thread of ours.

Without them zarr would use asyncio's default executor, which has six threads on two cores.
"""

from collections.abc import AsyncIterator, Callable, Coroutine
from contextvars import copy_context
from functools import partial
from typing import Any

from tffs.filesystem.base import Base
from tffs.runtime.workers import Batch, Pool


def _awaitable(name: str) -> Callable[..., Coroutine[Any, Any, Any]]:
    async def method(self: "Awaiting", *args: Any, **kwargs: Any) -> Any:
        return await self._in_thread(
            partial(copy_context().run, getattr(self, name), *args, **kwargs)
        )

    return method


class Awaiting(Base):
    mirror_sync_methods = False  # Here the async methods call the plain ones.

    def __init__(self, *, asynchronous: bool = False, **options: Any) -> None:
        super().__init__(**options)
        self.async_impl = self.asynchronous = asynchronous
        # Apart from the storage's pools, on which these calls wait.
        self._callers = Pool(self._storage.options.concurrency or 128)

    async def _in_thread(self, call: Callable[[], Any]) -> Any:
        import asyncio  # Slow to import, but whoever awaits has done so.
        from concurrent.futures import Future

        outcome: Future[Any] = Future()

        def run() -> None:
            if outcome.set_running_or_notify_cancel():
                try:
                    outcome.set_result(call())
                except BaseException as error:
                    outcome.set_exception(error)

        batch = Batch()
        batch.submit(self._callers, run)
        try:
            return await asyncio.wrap_future(outcome)
        except asyncio.CancelledError:
            batch.abandon()
            raise

    async def _walk(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        levels = self.walk(*args, **kwargs)
        while level := await self._in_thread(partial(next, levels, None)):
            yield level


_MIRRORED = (
    "cat cat_file cat_ranges copy cp_file du exists expand_path find get get_file glob info isdir "
    "isfile ls makedirs mkdir mv pipe pipe_file put put_file rm rm_file size sizes"
)
for _name in _MIRRORED.split():
    setattr(Awaiting, f"_{_name}", _awaitable(_name))
