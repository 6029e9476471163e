"""The listening sockets, and the thread whose event loop serves them."""

import asyncio
import contextlib
import logging
import os
import ssl
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple, TypeVar

from aiohttp import web
from aiohttp.http import HttpProcessingError

from tffs_emulator.controls import Controls
from tffs_emulator.store import Store
from tffs_emulator.store.seeding import seed
from tffs_emulator.wire.handler import Handler, authority

_T = TypeVar("_T")

_MAX_LINE_BYTES = 16 * 1024
_BACKLOG = 1024
_WILDCARDS = {"0.0.0.0": "127.0.0.1", "": "127.0.0.1", "::": "::1"}


class Listener(NamedTuple):
    host: str
    port: int
    tls: ssl.SSLContext | None


class Server:
    """Serving once constructed. Whatever stops it from starting is raised there."""

    def __init__(
        self, listeners: Sequence[Listener], root: Path | None, controls: Controls
    ) -> None:
        self.urls: list[str] = []
        self.pid = os.getpid()
        self._started: Future[None] = Future()
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._main(listeners, root, controls)),
            name="tffs-emulator",
            daemon=True,
        )
        self._thread.start()
        self._started.result()

    def call(self, function: Callable[[Store], _T]) -> _T:
        """Run `function` on the server's thread, between requests' steps."""

        async def run() -> _T:
            return function(self._store)

        return asyncio.run_coroutine_threadsafe(run(), self._loop).result()

    def stop(self) -> None:
        self._loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join()

    async def _main(
        self, listeners: Sequence[Listener], root: Path | None, controls: Controls
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._stopping = asyncio.Event()
        try:
            async with contextlib.AsyncExitStack() as stack:
                self._store = stack.enter_context(contextlib.closing(Store(root, controls)))
                server = web.Server(
                    Handler(self._store, controls),
                    access_log=None,
                    logger=_protocol_logger(),
                    auto_decompress=False,
                    max_line_size=_MAX_LINE_BYTES,
                    max_field_size=_MAX_LINE_BYTES,
                )
                stack.push_async_callback(_drop_connections, server)
                sockets = [await self._bind(server, listener, stack) for listener in listeners]
                if controls.data:
                    seed(self._store, controls.data, md5=controls.md5)
                for bound in sockets:
                    await bound.start_serving()
                self._started.set_result(None)
                await self._stopping.wait()
        except Exception as error:
            if self._started.done():
                raise
            self._started.set_exception(error)

    async def _bind(
        self, server: web.Server, listener: Listener, stack: contextlib.AsyncExitStack
    ) -> asyncio.Server:
        host, port, tls = listener
        bound = await self._loop.create_server(
            server, host, port, ssl=tls, backlog=_BACKLOG, start_serving=False
        )
        stack.callback(bound.close)
        address, port, *_ = bound.sockets[0].getsockname()
        scheme = "https" if tls else "http"
        self.urls.append(f"{scheme}://{authority(_WILDCARDS.get(address, address), port)}")
        return bound


async def _drop_connections(server: web.Server) -> None:
    """End every request now, stalled or not, while the store is still open for their cleanup."""
    transports = [connection.transport for connection in server.connections]
    while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=0.05)
    for transport in filter(None, transports):
        transport.abort()
    await asyncio.sleep(0)


def _protocol_logger() -> logging.Logger:
    """Aiohttp logs a traceback for each client that speaks bad HTTP; that is no error of ours."""
    logger = logging.getLogger("tffs_emulator.http")
    logger.addFilter(_is_our_fault)
    return logger


def _is_our_fault(record: logging.LogRecord) -> bool:
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)
