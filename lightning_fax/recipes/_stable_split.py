"""A split in which each image's place depends on that image alone, so that adding others does not move it."""

import warnings
from collections import defaultdict
from collections.abc import Mapping

from lightning_fax._util.text import join_truncated
from lightning_fax.recipes._fingerprints import as_fraction


def stable_split(
    identities: Mapping[str, str], shares: Mapping[str, float], seed: int
) -> dict[str, str]:
    """Return the split of each unit, from a hash of what identifies it: its patient, or its file's bytes.

    The test data takes the lowest hashes and the validation data the highest, so neither moves with the other's share.
    """
    places = {unit: as_fraction(f"{seed}:{identity}") for unit, identity in identities.items()}
    return {
        unit: "test"
        if place < shares["test"]
        else "val"
        if place >= 1 - shares["val"]
        else "train"
        for unit, place in places.items()
    }


def fill_empty_splits(
    splits: dict[str, str], classes: Mapping[str, str], shares: Mapping[str, float]
) -> None:
    """Move a unit into each split that a small class has missed by chance, if the class has one to spare."""
    members: dict[str, dict[str, list[str]]] = defaultdict(
        lambda: {"train": [], "val": [], "test": []}
    )
    for unit, split in splits.items():
        members[classes[unit]][split].append(unit)
    small = []
    for name, parts in members.items():
        for split in ("train", *(held_out for held_out in ("val", "test") if shares[held_out])):
            largest = max(parts.values(), key=len)
            if not parts[split] and (len(largest) > 1 or split == "train"):
                parts[split].append(largest.pop())
                splits[parts[split][0]] = split
                small.append(name)
    if small:
        warnings.warn(
            f"These classes have so few images that one was moved to give each split some: "
            f"{join_truncated(sorted(set(small)))}. That image may change its split when you add more.",
            stacklevel=1,
        )
