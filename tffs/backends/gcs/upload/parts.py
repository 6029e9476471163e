"""Temporary objects, and composing any number of objects into one."""

from collections.abc import Sequence
from functools import partial

from tffs import errors
from tffs.backends.gcs.mutations import Mutations, checksum_of, joined_checksum, verified
from tffs.backends.gcs.resources import Resource, placement
from tffs.core import paths
from tffs.core.backend import ABSENT
from tffs.core.stat import Stat
from tffs.net.transport import Body
from tffs.runtime.workers import run_each

_MOST_SOURCES = 32
_REFUSALS = (
    errors.PermissionDeniedError,
    errors.InvalidArgumentError,
    errors.FailedPreconditionError,
    errors.NotFoundError,
    errors.InternalError,
)


class Parts:
    """The temporaries that serve one target, beside it and in its storage class."""

    def __init__(self, mutations: Mutations, url: str, resource: Resource) -> None:
        self._mutations, self._url, self._resource = mutations, url, resource
        self._placement = placement(resource)
        self._live: set[str] = set()

    def new_name(self) -> str:
        name = paths.temporary_beside(self._url)
        self._live.add(name)
        return name

    def upload(self, body: Body) -> Stat:
        name, checksum = self.new_name(), checksum_of(body)
        send = partial(self._mutations.upload_once, name, body, checksum, self._placement)
        return verified(self._mutations.publish(name, ABSENT, send, lambda _: True), checksum)

    def are_possible(self) -> bool:
        """Whether temporaries can be made, composed and deleted here, tried on empty ones."""
        try:
            trial = self._compose_part([self.upload([])], True)
            self._mutations.delete(trial.url, trial.version)
        except _REFUSALS:
            self.discard()
            return False
        self._live.clear()
        return True

    def join(self, sources: Sequence[Stat], if_version: str | None, *, consume: bool) -> Stat:
        """Publish the target. With `consume`, the sources are our temporaries, and go."""
        while len(sources) > _MOST_SOURCES:
            starts = range(0, len(sources), _MOST_SOURCES)
            groups = [sources[start : start + _MOST_SOURCES] for start in starts]
            sources, consume = run_each(partial(self._compose_part, consume=consume), groups), True
        size = sum(source.size for source in sources)
        send = partial(self._mutations.compose_once, self._url, sources, consume)
        stat = self._mutations.publish_new(
            self._url, if_version, self._resource, size, joined_checksum(sources), send
        )
        if consume:
            self.consumed(sources)
        return stat

    def _compose_part(self, sources: Sequence[Stat], consume: bool) -> Stat:
        name = self.new_name()
        send = partial(self._mutations.compose_once, name, sources, consume, self._placement)
        stat = self._mutations.publish(name, ABSENT, send, lambda _: True)
        if consume:
            self.consumed(sources)
        return verified(stat, joined_checksum(sources))

    def consumed(self, sources: Sequence[Stat]) -> None:
        names = [source.url for source in sources]
        self._live.difference_update(names)
        self._mutations.confirm_consumed(names)

    def discard(self) -> None:
        names, self._live = list(self._live), set()
        self._mutations.discard(names)
