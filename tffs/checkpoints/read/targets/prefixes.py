"""Matching a checkpoint's names to a model's when one has a prefix that the other lacks."""

from collections import Counter
from collections.abc import Collection

from tffs.checkpoints.names import listed
from tffs.errors import InvalidArgumentError


def infer_prefixes(url: str, stored: Collection[str], wanted: Collection[str]) -> tuple[str, str]:
    """What to strip from stored names, and what then to add, to match most wanted ones."""
    strips, adds = _prefix_counts(stored, wanted), _prefix_counts(wanted, stored)
    scores = {(strip, ""): count for strip, count in strips.items()}
    scores |= {("", add): count for add, count in adds.items()}
    most = max(scores.values(), default=0)
    best = [choice for choice, count in scores.items() if count == most]
    if not best or ("", "") in best:
        return "", ""
    if len(best) > 1:
        choices = listed([strip or add for strip, add in best])
        raise InvalidArgumentError(
            url, f"the names match equally well with the prefixes {choices}; choose with prefix="
        )
    return best[0]


def _prefix_counts(longer: Collection[str], shorter: Collection[str]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for name in longer:
        cuts = [0, *(at + 1 for at, letter in enumerate(name) if letter in "./")]
        counts.update(name[:cut] for cut in cuts if name[cut:] in shorter)
    return counts
