"""The processes of a torch.distributed group, which succeed or fail together."""

from collections.abc import Callable
from typing import Any, TypeVar

from tffs.checkpoints.arrays.frameworks import require
from tffs.errors import InvalidArgumentError, StatusError, UnknownError

_Result = TypeVar("_Result")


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

    def gather(self, function: Callable[[], _Result]) -> list[_Result]:
        """Call `function` here, and return every rank's result. If any rank fails, all raise."""
        outcomes: list[Any] = [None] * self.size
        try:
            result = function()
        except BaseException as error:  # Ctrl-C too, or the others would wait for this rank.
            self.distributed.all_gather_object(outcomes, (None, self._portable(error)), self.group)
            raise
        self.distributed.all_gather_object(outcomes, (result, None), self.group)
        for _, failure in outcomes:
            if failure is not None:
                raise failure
        return [result for result, _ in outcomes]

    def _portable(self, error: BaseException) -> StatusError:
        """The error for the other ranks to raise. Not every exception can be pickled."""
        if isinstance(error, StatusError):
            kind = next(it for it in type(error).__mro__ if it.__module__ == "tffs.errors")
            portable: StatusError = kind(error.filename, f"rank {self.rank}: {error.strerror}")
            return portable
        return UnknownError(self.url, f"rank {self.rank}: {error!r}")
