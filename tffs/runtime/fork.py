"""State that a forked child must not share with its parent."""

import os
import weakref

_instances: "weakref.WeakValueDictionary[int, ForkAware]" = weakref.WeakValueDictionary()


class ForkAware:
    """Has `_after_fork` called in each forked child.

    A child inherits locks that may be held, sockets that the parent goes on using, and none of
    the threads. Resetting in place keeps files that were opened before the fork usable.
    """

    def __init__(self) -> None:
        _instances[id(self)] = self

    def _after_fork(self) -> None:
        raise NotImplementedError


class PerProcess(ForkAware):
    """Builds its state in `_reset`, at first and again in each forked child."""

    def __init__(self) -> None:
        super().__init__()
        self._reset()

    def _reset(self) -> None:
        raise NotImplementedError

    def _after_fork(self) -> None:
        self._reset()


def _notify_all() -> None:
    for instance in list(_instances.values()):
        instance._after_fork()


os.register_at_fork(after_in_child=_notify_all)
