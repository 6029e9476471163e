"""The processes of a torch.distributed group, which succeed or fail together."""

import pickle
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from tffs.checkpoints.arrays.frameworks import require
from tffs.errors import InvalidArgumentError, StatusError, UnknownError

_Result = TypeVar("_Result")
_RETURN_SECONDS = 2.0
"""A tracer may keep a collective's tensors for good, so the wait for them has an end."""


class Ranks:
    """Every rank of `group` makes one, and makes the same calls on it in the same order."""

    def __init__(self, url: str, group: Any) -> None:
        self.distributed = require(url, "torch.distributed")
        if not isinstance(group, self.distributed.ProcessGroup):
            raise InvalidArgumentError(
                url,
                "group must be a process group that this rank belongs to, such as "
                f"torch.distributed.group.WORLD, not {group!r}",
            )
        self.url, self.group = url, group
        self.rank: int = group.rank()
        self.size: int = group.size()
        self._torch = require(url, "torch")
        devices = [it.type for it in group._device_types]
        # NCCL carries only tensors that are on the accelerator.
        self.device = "cpu" if "cpu" in devices or not devices else devices[0]

    def gather(self, function: Callable[[], _Result]) -> list[_Result]:
        """Call `function` here, and return every rank's result. If any rank fails, all raise."""
        try:
            result = function()
        except BaseException as error:  # Ctrl-C too, or the others would wait for this rank.
            self._share((None, self._portable(error)))
            raise
        outcomes = self._share((result, None))
        for _, failure in outcomes:
            if failure is not None:
                raise failure
        return [result for result, _ in outcomes]

    def buffer(self, size: int, device: str | None = None) -> Any:
        """Room for `size` bytes. It is torch's own memory, since freeing numpy's needs the GIL."""
        return self._torch.empty(size, dtype=self._torch.uint8, device=device or self.device)

    def all_to_all(self, incoming: Any, outgoing: Any, sizes: list[list[int]]) -> None:
        """`sizes` has the bytes from each rank, and then the bytes for each."""
        with _lent(incoming, outgoing):
            self.distributed.all_to_all_single(incoming, outgoing, *sizes, group=self.group)

    def _share(self, value: Any) -> list[Any]:
        """As torch's `all_gather_object`, whose tensors are out of the reach of `_lent`."""
        message = pickle.dumps(value)
        sizes = [int.from_bytes(it) for it in self._all_gather(len(message).to_bytes(8))]
        # A pickle ends at its own mark, so the padding is never read.
        return [pickle.loads(it) for it in self._all_gather(message.ljust(max(sizes)))]

    def _all_gather(self, data: bytes) -> list[memoryview]:
        own = self.buffer(len(data), "cpu")
        own.numpy().data[:] = data
        own, everyones = own.to(self.device), [self.buffer(len(data)) for _ in range(self.size)]
        with _lent(own, *everyones):
            self.distributed.all_gather(everyones, own, self.group)
        return [it.cpu().numpy().data for it in everyones]

    def _portable(self, error: BaseException) -> StatusError:
        """The error for the other ranks to raise. Not every exception can be pickled."""
        if isinstance(error, StatusError):
            kind = next(it for it in type(error).__mro__ if it.__module__ == "tffs.errors")
            portable: StatusError = kind(error.filename, f"rank {self.rank}: {error.strerror}")
            return portable
        return UnknownError(self.url, f"rank {self.rank}: {error!r}")


@contextmanager
def _lent(*tensors: Any) -> Iterator[None]:
    """Run a collective, and wait until gloo's thread has let go of its tensors.

    That thread wakes the caller first, and then needs the GIL to let go. If the script has ended
    meanwhile, as it does after its last save, asking for the GIL aborts the process.
    """

    def holders() -> list[tuple[int, int]]:
        return [(it._use_count(), sys.getrefcount(it)) for it in tensors if it.is_cpu]

    before = holders()
    yield
    deadline = time.monotonic() + _RETURN_SECONDS
    while holders() != before and time.monotonic() < deadline:
        time.sleep(0.0001)
