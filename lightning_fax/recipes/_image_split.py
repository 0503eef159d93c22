"""Which split each image is in. An image keeps its split, whatever is added, moved or removed later."""

import filecmp
import hashlib
import os
import warnings
import zlib
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from lightning_fax._data.fields import SPLITS
from lightning_fax._util.checks import UsageError
from lightning_fax.recipes._image_set import Entry, ImageSet
from lightning_fax.recipes._label_cells import SEVERAL_LABELS
from lightning_fax.recipes._listing import folded
from lightning_fax.recipes._long_tail import split_by_class

_BYTES_HASHED = 2**16  # of each file, so that large photos cost no more than small ones
_UNCOMPRESSED = (".bmp", ".tif", ".tiff", ".ppm", ".pgm")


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
        contents: A hash of each image's bytes when it was first seen. The oldest checkpoints have none, so once a
            training image is gone, they hold no new image out.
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
        split_of_unit = self._splits_of_patients(keys, images.entries)
        contents = dict(self.contents)
        for key, entry in zip(keys, images.entries, strict=True):
            if key not in contents:
                contents[key] = _content_hash(entry)
        if any(key not in self.splits for key in keys):
            self._assign_new(keys, images, contents, split_of_unit, drawing)
        self.contents = contents
        return [self.splits[key] for key in keys]

    def release(self, entries: list[Entry], given: list[str]) -> None:
        """Give training the images that were drawn for a split which now has images of its own."""
        for key in map(_name_hash, entries):
            if self.splits.get(key) in given:
                self.splits[key] = "train"

    def unseen(
        self, held_out: list[Entry], splits: list[str], others: list[Entry], by_name: bool
    ) -> list[Entry]:
        """Return the images that are not in ``splits`` or ``others`` under any name, nor of a patient who is.

        ``by_name`` says that all splits share a folder, so that one name is one image.
        """
        contents = {value for key, value in self.contents.items() if self.splits[key] in splits}
        contents.update(map(_content_hash, others))
        names = {key for key, split in self.splits.items() if by_name and split == "train"}
        seen = {e for e in held_out if _name_hash(e) in names or _content_hash(e) in contents}
        patients = {entry.unit for entry in seen} - {None}
        return [entry for entry in held_out if entry not in seen and entry.unit not in patients]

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
        # The oldest checkpoints know only names, so any new image may be a training image that was renamed.
        if self._trained_without_content().difference(keys):
            drawing = replace(drawing, given=["val", "test"])
        _warn_of_several_classes(images.entries, [contents[key] for key in keys])

        # An image stays with its patient, or else with the files that have the same bytes.
        pairs = zip(keys, images.entries, strict=True)
        units = [entry.unit or str(contents[key]) for key, entry in pairs]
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
            # Only the first draw sees whole classes, and must give each split some of each.
            drawn = _stable_split(classes, drawing, fill=not split_of_unit)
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


def _stable_split(classes: dict[str, int], drawing: Drawing, fill: bool) -> dict[str, str]:
    """Return each unit's split, from a hash of its patient or its bytes.

    The test data takes the lowest hashes and the validation data the highest, so neither moves with the other's share.
    With ``fill``, a split that a small class has missed by chance takes the unit that is nearest to it.
    """
    places = {unit: _hashed(f"{drawing.seed}:{unit}".encode()) / 2**56 for unit in classes}
    members = defaultdict(list)
    for unit in sorted(classes, key=places.__getitem__):
        members[classes[unit]].append(unit)
    splits: dict[str, str] = {}
    for units in members.values():
        sizes = {
            "test": sum(places[unit] < drawing.share("test") for unit in units),
            "val": sum(places[unit] >= 1 - drawing.share("val") for unit in units),
        }
        if fill:
            sizes = {name: max(size, int(drawing.share(name) > 0)) for name, size in sizes.items()}
            while sum(sizes.values()) >= len(units):  # one unit stays for training
                sizes[max(sizes, key=sizes.__getitem__)] -= 1
        trained = len(units) - sum(sizes.values())
        names = ["test"] * sizes["test"] + ["train"] * trained + ["val"] * sizes["val"]
        splits.update(zip(units, names, strict=True))
    return splits


def _warn_of_several_classes(entries: list[Entry], contents: list[int]) -> None:
    """Warn of one image in several classes, whether it was linked or copied."""
    first: dict[int, Entry] = {}
    for entry, content in zip(entries, contents, strict=True):
        other = first.setdefault(content, entry)
        differ = folded(other.label) != folded(entry.label)
        if differ and filecmp.cmp(other.image, entry.image, shallow=False):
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
            content = file.read(_BYTES_HASHED)
            # Without compression, different images may share a nearly blank middle.
            is_raw = entry.image.suffix.lower() in _UNCOMPRESSED
            if is_raw and len(zlib.compress(content, 1)) < len(content) / 10:
                file.seek(0)
                content = file.read()
            return _hashed(b"%d:" % size + content)
    except OSError:  # it is refused by name when it is loaded
        return _name_hash(entry)


def _hashed(data: bytes) -> int:
    """Return a hash below 2 ** 56 that is the same on every machine."""
    return int.from_bytes(hashlib.blake2b(data, digest_size=7).digest())
