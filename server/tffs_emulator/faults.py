"""Faults to inject, and the choice of which request each one hits."""

import dataclasses
import random
from collections.abc import Collection, Mapping
from dataclasses import KW_ONLY, dataclass
from fnmatch import fnmatchcase
from typing import Any

KINDS = ("status", "cut", "stall", "corrupt", "lost_reply", "short_ack", "slow", "empty_page")
CALLS = (
    "download", "stat", "list", "upload", "start_upload", "upload_chunk", "compose", "copy",
    "rewrite", "move", "patch", "delete", "batch", "bucket", "folder", "restore", "acl",
)  # fmt: skip
_ONLY_CALLS = {
    "corrupt": ("download", "upload", "upload_chunk"),
    "short_ack": ("upload_chunk",),
    "empty_page": ("list",),
}
_ONLY_KINDS = {
    "status": ("status",),
    # Tests pass one `after` to each way of losing a reply, so lost_reply takes it too.
    "after": ("cut", "stall", "corrupt", "slow", "lost_reply"),
    "rate": ("slow",),
}


@dataclass(frozen=True, slots=True)
class Fault:
    """Something that goes wrong with the requests that match.

    Attributes:
        kind: One of status, cut, stall, corrupt, lost_reply, short_ack, slow and empty_page.
        call: The call or calls to hit, such as "download"; None is any.
        name: An fnmatch pattern for the object's name (of a copy: the destination's).
        status: The HTTP status of a "status" fault.
        after: Bytes that pass before a cut, stall, corruption or slowdown. A shorter body does
            not match. A lost_reply passes no byte, whatever this is.
        rate: Bytes a second of a "slow" fault.
        times: How often to fire; None is for ever.
        skip: How many matching requests to let through first.
        probability: The chance that a matching request is hit, drawn from `seed`.
        seed: Makes those draws repeatable.

    Raises:
        ValueError: A field is invalid, or means nothing for this kind.

    Example:
        ```python
        gcs.inject(Fault("cut", call="download", name="*.safetensors", after=1 << 20, times=3))
        ```
    """

    kind: str
    _: KW_ONLY
    call: str | tuple[str, ...] | None = None
    name: str | None = None
    status: int = 503
    after: int = 0
    rate: float = 65536
    times: int | None = 1
    skip: int = 0
    probability: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise ValueError(f"unknown fault {self.kind!r}; choose from {', '.join(KINDS)}")
        if isinstance(self.call, list):
            object.__setattr__(self, "call", tuple(self.call))
        calls = _ONLY_CALLS.get(self.kind, CALLS)
        for call in _calls_of(self):
            if call not in calls:
                raise ValueError(f"{self.kind} cannot hit {call!r}; choose from {', '.join(calls)}")
        if not isinstance(self.name, str | None):
            raise ValueError(f"a fault's name is a pattern, not {self.name!r}")
        _require_number("status", self.status, int, 400, 599)
        _require_number("rate", self.rate, float, 1)
        _require_number("probability", self.probability, float, 0, 1)
        for field in ("after", "skip", "seed"):
            _require_number(field, getattr(self, field), int, 0)
        if self.times is not None:
            _require_number("times", self.times, int, 1)
        if self.call == ():
            raise ValueError("a fault with an empty call would hit nothing; None is any call")
        for setting in dataclasses.fields(self):
            kinds = _ONLY_KINDS.get(setting.name, KINDS)
            if self.kind not in kinds and getattr(self, setting.name) != setting.default:
                raise ValueError(f"{setting.name} is only for a fault of {', '.join(kinds)}")


def fault_from_json(document: Mapping[str, Any]) -> Fault:
    fields = [field.name for field in dataclasses.fields(Fault)]
    for key in document:
        if key not in fields:
            raise ValueError(f"a fault has no {key!r}; its fields are {', '.join(fields)}")
    if "kind" not in document:
        raise ValueError(f"a fault needs a kind: one of {', '.join(KINDS)}")
    return Fault(**document)


def _calls_of(fault: Fault) -> tuple[str, ...]:
    if fault.call is None:
        return ()
    return fault.call if isinstance(fault.call, tuple) else (fault.call,)


def _require_number(field: str, value: float, kind: type, low: int, high: int = 2**63) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, kind)) or not low <= value <= high:
        bounds = f"at least {low}" if high == 2**63 else f"from {low} to {high}"
        number = "a whole number" if kind is int else "a number"
        raise ValueError(f"a fault's {field} must be {number}, {bounds}, not {value!r}")


class _Armed:
    def __init__(self, fault: Fault) -> None:
        self.fault = fault
        self.fired = 0
        self._seen = 0
        self._random = random.Random(fault.seed)

    def matches(self, call: str, name: str) -> bool:
        fault = self.fault
        return (fault.call is None or call in _calls_of(fault)) and (
            fault.name is None or fnmatchcase(name, fault.name)
        )

    def fires(self) -> bool:
        self._seen += 1
        return self._seen > self.fault.skip and self._random.random() < self.fault.probability


class FaultPlan:
    """The faults that are waiting, in the order given."""

    def __init__(self) -> None:
        self.fired = 0
        self._armed: list[_Armed] = []

    @property
    def pending(self) -> list[Fault]:
        return [armed.fault for armed in self._armed]

    def add(self, fault: Fault) -> None:
        self._armed.append(_Armed(fault))

    def clear(self) -> None:
        self._armed.clear()
        self.fired = 0

    def take(
        self, kinds: Collection[str], call: str, name: str, span: range | None = None
    ) -> Fault | None:
        """Fire the first fault of these kinds that matches, with its `after` inside `span`."""
        for armed in self._armed:
            fault = armed.fault
            in_reach = fault.kind in kinds and (span is None or fault.after in span)
            if in_reach and armed.matches(call, name) and armed.fires():
                armed.fired += 1
                self.fired += 1
                if armed.fired == fault.times:
                    self._armed.remove(armed)
                return fault
        return None
