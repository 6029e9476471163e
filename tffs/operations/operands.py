"""A path as a user gave it, with what its spelling says."""

from contextlib import suppress
from dataclasses import dataclass

from tffs.core.stat import Stat


@dataclass(frozen=True, slots=True)
class Operand:
    url: str
    has_slash: bool = False
    """It names a folder, never a file. As a source, it stands for the folder's contents."""
    known: Stat | None = None
    """What it names, if that is settled already, as for one version of a file."""
    keeps_name: bool = False
    """As a source it is the folder itself despite the slash, as in the shell's cp."""


def as_operand(given: str | Operand) -> Operand:
    return Operand(given) if isinstance(given, str) else given


def passing_over_missing(enabled: bool) -> suppress:
    kinds = (FileNotFoundError, NotADirectoryError) if enabled else ()
    return suppress(*kinds)
