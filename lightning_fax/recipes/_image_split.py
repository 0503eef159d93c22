"""Which split each image is in. An image keeps its split, whatever is added, moved or removed later."""

import hashlib
import os
import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from lightning_fax._data.fields import SPLITS
from lightning_fax._util.checks import UsageError
from lightning_fax._util.text import join_truncated
from lightning_fax.recipes._image_set import Entry, ImageSet
from lightning_fax.recipes._label_cells import SEVERAL_LABELS
from lightning_fax.recipes._listing import folded
from lightning_fax.recipes._long_tail import split_by_class

_BYTES_HASHED = 2**16  # of each file, so that large photos cost no more than small ones


@dataclass(frozen=True)
class Drawing:
    """How images that have no split yet get one.

    Attributes:
        shares: The share of each class for "val" and for "test".
        given: The held-out splits for which the user has set images aside, so that none are drawn.
        seed: Decides the draw.
        stable: Whether to go by a hash of each image or patient, and not by exact shares.
    """

    shares: Mapping[str, float]
    given: list[str]
    seed: int
    stable: bool

    def share(self, split: str) -> float:
        return 0.0 if split in self.given else self.shares[split]


@dataclass
class ImageSplit:
    """The split of every image seen so far, by a hash of its path in its folder. Checkpoints store it.

    Attributes:
        splits: Each image's split.
        contents: A hash of each image's bytes when it was first seen. The oldest checkpoints have none.
    """

    splits: dict[int, str] = field(default_factory=dict)
    contents: dict[int, int] = field(default_factory=dict)

    def state_dict(self) -> dict[str, Any]:
        splits = {
            name: torch.tensor([key for key, split in self.splits.items() if split == name])
            for name in SPLITS
        }
        contents = torch.tensor(list(self.contents.items()), dtype=torch.int64)
        return {"splits": splits, "contents": contents}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "ImageSplit":
        splits = {key: name for name, keys in state["splits"].items() for key in keys.tolist()}
        return cls(splits, {} if state["contents"] is None else dict(state["contents"].tolist()))

    def assign(self, images: ImageSet, drawing: Drawing) -> list[str]:
        """Return the split of each image, after drawing one for those that have none."""
        keys = [_name_hash(entry) for entry in images.entries]
        for key in keys:
            if self.splits.get(key) in drawing.given:
                self.splits[key] = "train"
        split_of_unit = self._splits_of_patients(keys, images.entries)
        contents = dict(self.contents)
        for key, entry in zip(keys, images.entries, strict=True):
            if key not in contents:
                contents[key] = _content_hash(entry)
        if any(key not in self.splits for key in keys):
            self._assign_new(keys, images, contents, split_of_unit, drawing)
        self.contents = contents
        return [self.splits[key] for key in keys]

    def warn_of_trained(self, split: str, held_out: list[Entry], by_name: bool) -> None:
        """Warn of held-out images that were trained on, through a copy, a link, a new name or a given split.

        ``by_name`` says that all splits share a folder, so that one name is one image.
        """
        contents = {value for key, value in self.contents.items() if self.splits[key] == "train"}
        names = self._trained_without_content() if by_name else set()
        seen = [e for e in held_out if _name_hash(e) in names or _content_hash(e) in contents]
        if seen:
            warnings.warn(
                f"{len(seen):,} of the {len(held_out):,} `{split}` images are also training "
                f"images, such as {seen[0].name}, so their scores are too good. Take them out of "
                f"`{split}`, or train without them.",
                stacklevel=1,
            )

    def _trained_without_content(self) -> set[int]:
        trained = {key for key, split in self.splits.items() if split == "train"}
        return trained - self.contents.keys()

    def _splits_of_patients(self, keys: list[int], entries: list[Entry]) -> dict[str, str]:
        """Return the split of each ``keep_together`` value that has one, and refuse a value that has two."""
        found: dict[str, str] = {}
        for key, entry in zip(keys, entries, strict=True):
            split = self.splits.get(key)
            if split and entry.unit is not None and found.setdefault(entry.unit, split) != split:
                raise UsageError(
                    f"The checkpoint has images of {entry.unit!r} in both {found[entry.unit]} and "
                    f"{split}, so its held-out scores are too good. Train again with "
                    "`keep_together`."
                )
        return found

    def _assign_new(
        self,
        keys: list[int],
        images: ImageSet,
        contents: dict[int, int],
        split_of_unit: dict[str, str],
        drawing: Drawing,
    ) -> None:
        new_keys = set(keys) - self.splits.keys()
        if gone := self._trained_without_content().difference(keys):
            warnings.warn(
                f"{len(gone):,} of the checkpoint's training images are gone, and "
                f"{len(new_keys):,} images are new. If they were moved or renamed, some are now "
                "held out, and the scores are too good. Put them back.",
                stacklevel=1,
            )
        _warn_of_several_classes(images.entries, [contents[key] for key in keys])

        # An image stays with its patient, or else with the file that its links lead to.
        units = [os.path.realpath(e.image) if e.unit is None else e.unit for e in images.entries]
        for key, unit in zip(keys, units, strict=True):
            if key not in new_keys:
                split_of_unit[unit] = self.splits[key]

        # An image that was seen under another name keeps its split. Training wins over the others.
        known = [key for key in contents if key not in new_keys]
        known.sort(key=lambda key: self.splits[key] == "train")
        split_of_content = {contents[key]: self.splits[key] for key in known}
        for key, unit in zip(keys, units, strict=True):
            if key in new_keys and (split := split_of_content.get(contents[key])):
                split_of_unit.setdefault(unit, "train" if split in drawing.given else split)

        classes = _rarest_classes(units, images.strata, skipped=split_of_unit)
        if drawing.stable:
            rows = zip(keys, units, images.entries, strict=True)
            identities = {unit: entry.unit or str(contents[key]) for key, unit, entry in rows}
            drawn = {unit: _stable_split(identities[unit], drawing) for unit in classes}
            if not split_of_unit:  # this is the first draw
                _fill_empty_splits(drawn, classes, [*images.classes, "no label"], drawing)
        else:
            drawn = _exact_split(classes, drawing)
        split_of_unit |= drawn
        for key, unit in zip(keys, units, strict=True):
            self.splits.setdefault(key, split_of_unit[unit])


def _rarest_classes(units: list[str], strata: list[int], skipped: Mapping) -> dict[str, int]:
    """Return the class of each unit that is not skipped. A unit of several classes counts for its rarest."""
    frequency = Counter(strata)
    rarest: dict[str, int] = {}
    for unit, label in zip(units, strata, strict=True):
        if unit not in skipped:
            rarest[unit] = min(rarest.get(unit, label), label, key=frequency.__getitem__)
    return rarest


def _exact_split(classes: dict[str, int], drawing: Drawing) -> dict[str, str]:
    """Give each split its share of each class, and at least one unit, as long as one stays for training."""
    if not classes:
        return {}
    labels = torch.tensor(list(classes.values()))
    counts = labels.bincount()
    left = counts
    sizes = {}
    for split in ("val", "test"):
        share = drawing.share(split)
        wanted = (counts * share).round().long().clamp_min(int(share > 0))
        sizes[split] = wanted.minimum(left - 1).clamp_min(0)
        left = left - sizes[split]
    sizes["train"] = left
    parts = split_by_class(labels, [size.tolist() for size in sizes.values()], drawing.seed)
    units = list(classes)
    return {
        units[row]: split
        for split, rows in zip(sizes, parts, strict=True)
        for row in rows.tolist()
    }


def _stable_split(identity: str, drawing: Drawing) -> str:
    """Return a unit's split, from a hash of its patient or its bytes.

    The test data takes the lowest hashes and the validation data the highest, so neither moves with the other's share.
    """
    place = _hashed(f"{drawing.seed}:{identity}".encode()) / 2**56
    if place < drawing.share("test"):
        return "test"
    return "val" if place >= 1 - drawing.share("val") else "train"


def _fill_empty_splits(
    splits: dict[str, str], classes: dict[str, int], names: list[str], drawing: Drawing
) -> None:
    """Move a unit into each split that a small class has missed by chance, if the class has one to spare."""
    members: dict[str, dict[str, list[str]]] = defaultdict(lambda: {s: [] for s in SPLITS})
    for unit, split in splits.items():
        members[names[classes[unit]]][split].append(unit)
    wanted = [split for split in SPLITS if split == "train" or drawing.share(split)]
    small = set()
    for name, parts in members.items():
        for split in wanted:
            largest = max(parts.values(), key=len)
            if not parts[split] and (len(largest) > 1 or split == "train"):
                moved = largest.pop()
                parts[split].append(moved)
                splits[moved] = split
                small.add(name)
    if small:
        warnings.warn(
            "These classes have so few images that one was moved to give each split some: "
            f"{join_truncated(sorted(small))}. That image may change its split when you add more.",
            stacklevel=1,
        )


def _warn_of_several_classes(entries: list[Entry], contents: list[int]) -> None:
    """Warn of one image in several classes, whether it was linked or copied."""
    first: dict[int, Entry] = {}
    for entry, content in zip(entries, contents, strict=True):
        other = first.setdefault(content, entry)
        if folded(other.label) != folded(entry.label):
            warnings.warn(
                f"{other.name} and {entry.name} are one file in two classes, so each counts as a "
                "mistake for the other. Remove one, or if an image may have several labels, "
                f"{SEVERAL_LABELS}.",
                stacklevel=1,
            )
            return


def _name_hash(entry: Entry) -> int:
    return _hashed(os.fsencode(entry.name))


def _content_hash(entry: Entry) -> int:
    """Hash the file's size and its middle, since headers and borders repeat. A small file is hashed whole."""
    try:
        with entry.image.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - _BYTES_HASHED, 0) // 2)
            return _hashed(b"%d:" % size + file.read(_BYTES_HASHED))
    except OSError:  # it is refused by name when it is loaded
        return _name_hash(entry)


def _hashed(data: bytes) -> int:
    """Return a hash below 2 ** 56 that is the same on every machine."""
    return int.from_bytes(hashlib.blake2b(data, digest_size=7).digest())
