"""Checking the boxes that a partitioned tensor is stored as."""

import random
from collections import defaultdict
from collections.abc import Sequence

from tffs.checkpoints.arrays.dtypes import Shape
from tffs.checkpoints.formats.index import Malformed, Piece

_PRIME = (1 << 61) - 1


def require_tiling(shape: Shape, pieces: Sequence[Piece]) -> None:
    """Raise unless the boxes cover each element exactly once.

    Comparing pairs would be quadratic. Boxes tile a shape exactly if their volumes add up to its
    volume however the axes are stretched, so one random stretch decides it.
    """
    dice = random.Random(0)
    stretched: defaultdict[tuple[int, int], int] = defaultdict(lambda: dice.randrange(_PRIME))

    def volume(origin: Shape, lengths: Shape) -> int:
        product = 1
        for axis, (low, length) in enumerate(zip(origin, lengths, strict=True)):
            if not 0 <= low <= low + length <= shape[axis]:
                raise Malformed(f"a slice at {origin} of shape {lengths} lies outside it")
            product = product * (stretched[axis, low + length] - stretched[axis, low]) % _PRIME
        return product

    if any(not len(piece.origin) == len(piece.shape) == len(shape) for piece in pieces):
        raise Malformed("a slice has another number of axes than the tensor")
    covered = sum(volume(piece.origin, piece.shape) for piece in pieces)
    if (covered - volume((0,) * len(shape), shape)) % _PRIME:
        raise Malformed("a slice is missing, or two overlap")
