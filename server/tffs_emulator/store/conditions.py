"""Generation and metageneration preconditions."""

from collections.abc import Mapping
from typing import NamedTuple, Self

from tffs_emulator.errors import ApiError
from tffs_emulator.values import Json, parse_int

_PARAMETERS = (
    "GenerationMatch",
    "MetagenerationMatch",
    "GenerationNotMatch",
    "MetagenerationNotMatch",
)


def condition_not_met() -> ApiError:
    return ApiError(412, "At least one of the pre-conditions you specified did not hold.")


def not_modified() -> ApiError:
    return ApiError(304, "Not Modified")


class Conditions(NamedTuple):
    generation: int | None = None
    metageneration: int | None = None
    not_generation: int | None = None
    not_metageneration: int | None = None

    @classmethod
    def from_query(cls, query: Mapping[str, str], prefix: str = "if") -> Self:
        return cls(*(parse_int(query.get(prefix + name), prefix + name) for name in _PARAMETERS))

    def check(self, resource: Json | None) -> None:
        """Raise 412 or 304 unless all hold for `resource`, which is None if there is none."""
        generation = int(resource.get("generation", 0)) if resource else 0
        metageneration = int(resource["metageneration"]) if resource else None
        if self.generation not in (None, generation):
            raise condition_not_met()
        if self.metageneration not in (None, metageneration):
            raise condition_not_met()
        if self.not_generation is not None and generation in (0, self.not_generation):
            raise not_modified()
        if self.not_metageneration is not None and self.not_metageneration == metageneration:
            raise not_modified()


UNCONDITIONAL = Conditions()
