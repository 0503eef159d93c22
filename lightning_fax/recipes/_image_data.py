"""What the DataModules for the user's own files share: held-out splits, loaders, and class names that travel."""

import os
import re
import warnings
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from types import MappingProxyType
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Subset

from lightning_fax._model import checkpoints
from lightning_fax._util.checks import UsageError, choice, count, format_version, fraction
from lightning_fax.recipes._fingerprints import of_content, of_name
from lightning_fax.recipes._image_files import RESIZE_MODES, loses_much_to_crop, upright_size
from lightning_fax.recipes._image_set import Entry, ImageSet
from lightning_fax.recipes._label_cells import SEVERAL_LABELS
from lightning_fax.recipes._listing import as_seen, folded
from lightning_fax.recipes._long_tail import split_by_class
from lightning_fax.recipes._stable_split import fill_empty_splits, stable_split

_FORMAT_VERSION = 3
HELD_OUT = ("val", "test")
_SPLITS = ("train", *HELD_OUT)
_SIZES_READ = 100  # images whose shape is looked at before training


class ImageData(LightningDataModule, ABC):
    """The base of the DataModules for the user's own images.

    Args:
        image_size: The side of the square that each image is scaled to.
        resize: How an image becomes square: "crop" its centre, "pad" it with black, or "squash" it.
        flip: Mirror training images at random. Turn it off where left and right tell classes apart.
        val_share: The share of each class to hold out for validation, where no validation images are given.
        test_share: The same for testing.
        batch_size: The number of images in a batch.
        num_workers: Loader processes.
        seed: Decides which images are held out, unless a checkpoint has decided that already.
        stable_split: Choose each image's split by a hash of its bytes or its patient, so that it keeps that split when
            images are added and a new model is trained. The shares then hold on average, and not exactly.
    """

    _contents: Mapping[int, int] = MappingProxyType(
        {}
    )  # each name's bytes when first seen; version 1 has none
    _stored_names: tuple[str, ...] = ()  # a checkpoint's classes
    _splits_share_a_folder = False  # so that one name is one image
    multilabel = False  # whether an image may have several labels
    resize, stable_split, _is_described = (
        "crop",
        False,
        False,
    )  # also for pickles of earlier releases

    def __init__(
        self,
        *,
        image_size: int = 224,
        resize: str = "crop",
        flip: bool = True,
        val_share: float = 0.15,
        test_share: float = 0.15,
        batch_size: int = 32,
        num_workers: int = 0,
        seed: int = 0,
        stable_split: bool = False,
    ) -> None:
        super().__init__()
        self.image_size, self.flip, self.seed = count("image_size", image_size), flip, seed
        self.resize, self.stable_split = choice("resize", resize, RESIZE_MODES), stable_split
        self.batch_size, self.num_workers = (
            count("batch_size", batch_size),
            count("num_workers", num_workers, low=0),
        )
        self.shares = {
            "val": fraction("val_share", val_share),
            "test": fraction("test_share", test_share),
        }
        if sum(self.shares.values()) >= 1:
            raise UsageError("`val_share` and `test_share` leave no training images. Lower them.")
        self.class_names: list[str] | None = None
        self._splits: dict[int, str] = {}  # by a hash of the image's path in its folder

    @abstractmethod
    def _is_given(self, split: str) -> bool:
        """Whether the user has set images aside for ``split``."""

    @abstractmethod
    def _listed(self, split: str) -> list[Entry]:
        """Return the images given for ``split``, in an order that depends on their names alone."""

    def _images(self, split: str, augment: bool) -> ImageSet:
        entries = self._listed(split)
        names, targets = self.class_names or [], self._targets(entries)
        return ImageSet(
            entries, targets, names, self.image_size, augment, self.flip, resize=self.resize
        )

    def _targets(self, entries: list[Entry]) -> Any:
        example = {entry.label: entry.image for entry in entries}
        indices = {label: self._index_of(label, str(image)) for label, image in example.items()}
        return [indices[entry.label] for entry in entries]

    def train_dataloader(self) -> DataLoader:
        dataset = self._split("train")
        if self.trainer is not None and self.trainer.state.fn == "fit" and not self._is_described:
            self._describe_training()
        lone_last = len(dataset) % self.batch_size == 1 and len(dataset) > 1  # type: ignore[arg-type]
        return self._loader(
            dataset, shuffle=True, drop_last=lone_last
        )  # BatchNorm cannot train on one image

    def val_dataloader(self) -> DataLoader:
        return self._loader(self._split("val"))

    def test_dataloader(self) -> DataLoader:
        return self._loader(self._split("test"))

    def predict_dataloader(self) -> DataLoader:
        return self.test_dataloader()

    def state_dict(self) -> dict[str, Any]:
        splits = {
            name: torch.tensor([key for key, at in self._splits.items() if at == name])
            for name in _SPLITS
        }
        stored = {
            "class_names": self.class_names,
            "image_size": self.image_size,
            "resize": self.resize,
        }
        contents = torch.tensor(list(self._contents.items()), dtype=torch.int64)
        return {
            "format_version": _FORMAT_VERSION,
            **stored,
            "splits": splits,
            "contents": contents,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        format_version(type(self).__name__, state_dict, _FORMAT_VERSION)
        self.class_names, self._stored_names = (
            state_dict["class_names"],
            tuple(state_dict["class_names"] or ()),
        )
        self._contents = dict(state_dict["contents"].tolist()) if "contents" in state_dict else {}
        self._splits = {
            key: name for name, keys in state_dict["splits"].items() for key in keys.tolist()
        }
        trained = {
            "image_size": state_dict["image_size"],
            "resize": state_dict.get("resize", "crop"),
        }  # before version 3
        for name, value in trained.items():
            if value != getattr(self, name):
                warnings.warn(
                    f"The checkpoint was trained with `{name}` {value}, and this run has {getattr(self, name)}. Use "
                    "the same, unless you mean to change it.",
                    stacklevel=1,
                )

    def _describe_training(self) -> None:
        """Say what flips and crops hide from the model, since no score would show the cause."""
        self._is_described = True
        if self.flip:
            flips = "Training mirrors images at random, so left cannot be told from right"
            if sided := [
                name
                for name in self.class_names or ()
                if re.search("(?<![a-z])(left|right)", name.lower())
            ]:
                warnings.warn(
                    f"{flips}, and a class is named {sided[0]!r}. Set the data's `flip: false`.",
                    stacklevel=1,
                )
            else:
                rank_zero_info(
                    f"{flips}. For classes such as hands, arrows or letters, set the data's `flip: false`."
                )
        entries, are_long = self._listed("train") if self.resize == "crop" else [], []
        for entry in entries[:: len(entries) // _SIZES_READ + 1]:
            with suppress(UsageError):  # it is refused by name when it is loaded
                are_long.append(loses_much_to_crop(upright_size(entry.image)))
        if sum(are_long) > 0.1 * len(are_long):
            warnings.warn(
                f"About {sum(are_long) / len(are_long):.0%} of the images are so tall or wide that cropping them to a "
                "square cuts more than a third away. To keep all of each, set the data's `resize` to pad or squash.",
                stacklevel=1,
            )

    def _take_classes_from(self, checkpoint: dict[str, Any]) -> None:
        """Adopt the classes of the ``init_from`` checkpoint before the model is built.

        Its weights are loaded after the optimiser is made, which is too late to give the model more classes.
        """
        if self.class_names and (stored := checkpoints.data_state(checkpoint, self)) is not None:
            self._stored_names = tuple(stored["class_names"] or ())
            self.class_names = self._stored_or(self.class_names)

    def _fine_tune_from(self, checkpoint: dict[str, Any]) -> None:
        """Load the split of the ``init_from`` checkpoint, so that no image that it was trained on is held out."""
        if (stored := checkpoints.data_state(checkpoint, self)) is not None:
            names = self.class_names
            self.load_state_dict(stored)
            self.class_names = names

    def _stored_or(self, found: list[str]) -> list[str]:
        """Return the checkpoint's classes if each one found is among them. The others have no images now."""
        fits = Counter(map(folded, found)) <= Counter(map(folded, self._stored_names))
        return list(self._stored_names) if fits and self._stored_names else found

    def _split(self, split: str) -> Dataset:
        if split != "train" and self._is_given(split):
            dataset = self._images(split, augment=False)
            if not self._contents:
                with suppress(UsageError):  # a test needs no training images
                    self._split("train")
            self._warn_of_trained(split, dataset.entries)
            return dataset
        dataset = self._images("train", augment=split == "train")
        keys = list(map(of_name, dataset.entries))
        self._assign(keys, dataset)
        rows = [row for row, key in enumerate(keys) if self._splits[key] == split]
        if split != "train":
            if not rows and self.shares[split]:
                raise UsageError(
                    f"No image is left for `{split}` that is not trained on. Give it images of its own."
                )
            self._warn_of_trained(split, [dataset.entries[row] for row in rows])
        return Subset(dataset, rows)

    def _warn_of_trained(self, split: str, held_out: list[Entry]) -> None:
        """Warn of held-out images that were trained on, through a copy, a link, a new name or a given split."""
        trained = {
            content for key, content in self._contents.items() if self._splits[key] == "train"
        }
        by_name = self._trained_without_content() if self._splits_share_a_folder else set()
        if seen := [
            entry
            for entry in held_out
            if of_name(entry) in by_name or of_content(entry) in trained
        ]:
            warnings.warn(
                f"{len(seen):,} of the {len(held_out):,} `{split}` images are also training images, such as "
                f"{seen[0].name}, so their scores are too good. Take them out of `{split}`, or train without them.",
                stacklevel=1,
            )

    def _trained_without_content(self) -> set[int]:
        return {
            key
            for key, split in self._splits.items()
            if split == "train" and key not in self._contents
        }

    def _assign(self, keys: list[int], dataset: ImageSet) -> None:
        """Split the images that have no split yet. The others keep theirs, whatever was added, moved or removed."""
        given = [name for name in HELD_OUT if self._is_given(name)]
        entries = dict(zip(keys, dataset.entries, strict=True))
        contents = {
            key: of_content(entry) for key, entry in entries.items() if key not in self._contents
        }
        split_of: dict[str, str] = {}
        self._splits.update({key: "train" for key in keys if self._splits.get(key) in given})
        for key, entry in entries.items():
            split = self._splits.get(key)
            if (
                split
                and entry.unit is not None
                and split_of.setdefault(entry.unit, split) != split
            ):
                raise UsageError(
                    f"The checkpoint has images of {entry.unit!r} in both {split_of[entry.unit]} and {split}, so its "
                    "held-out scores are too good. Train again with `keep_together`."
                )
        unknown = [key for key in entries if key not in self._splits]
        if unknown and (gone := self._trained_without_content() - entries.keys()):
            warnings.warn(
                f"{len(gone):,} of the checkpoint's training images are gone, and {len(unknown):,} images are new. If "
                "they were moved or renamed, some are now held out, and the scores are too good. Put them back.",
                stacklevel=1,
            )
        known = {
            **self._contents,
            **{key: content for key, content in contents.items() if key in self._splits},
        }
        if unknown:
            units, content_of = _units(dataset), {**known, **contents}
            _warn_of_several_classes(dataset.entries, [content_of[key] for key in keys])
            split_of.update(
                {
                    unit: self._splits[key]
                    for key, unit in zip(keys, units, strict=True)
                    if key in known
                }
            )
            earlier = {
                known[key]: self._splits[key]
                for key in sorted(known, key=lambda k: self._splits[k] == "train")
            }
            for key, unit in zip(keys, units, strict=True):
                if key not in known and (
                    split := earlier.get(contents[key])
                ):  # under another name
                    split_of.setdefault(unit, "train" if split in given else split)
            new = self._rarest_class_of(units, dataset, split_of)
            if self.stable_split:
                identities = {
                    unit: entries[key].unit or str(content_of[key])
                    for key, unit in zip(keys, units, strict=True)
                }
                split_of |= self._hashed(
                    {unit: identities[unit] for unit in new}, new, given, is_first=not split_of
                )
            elif new:
                parts, order = self._draw(torch.tensor(list(new.values())), given), list(new)
                split_of |= {
                    order[row]: name for name, part in parts.items() for row in part.tolist()
                }
            for key, unit in zip(keys, units, strict=True):
                self._splits.setdefault(key, split_of[unit])
        self._contents = {**self._contents, **contents}

    def _rarest_class_of(
        self, units: list[str], dataset: ImageSet, split_of: dict[str, str]
    ) -> dict[str, int]:
        """Return the class of each unit that has no split yet."""
        frequency, rarest = Counter(strata := dataset.strata), dict[str, int]()
        for unit, label in zip(units, strata, strict=True):
            if unit not in split_of:  # a unit of several classes counts for its rarest
                rarest[unit] = min(rarest.get(unit, label), label, key=frequency.__getitem__)
        return rarest

    def _shares_to_draw(self, given: list[str]) -> dict[str, float]:
        return {name: 0.0 if name in given else self.shares[name] for name in HELD_OUT}

    def _hashed(
        self, identities: dict[str, str], labels: dict[str, int], given: list[str], is_first: bool
    ) -> dict[str, str]:
        shares, names = self._shares_to_draw(given), [*(self.class_names or ()), "no label"]
        splits = stable_split(identities, shares, self.seed)
        if is_first:
            fill_empty_splits(
                splits, {unit: names[label] for unit, label in labels.items()}, shares
            )
        return splits

    def _draw(self, labels: Tensor, given: list[str]) -> dict[str, Tensor]:
        shares = self._shares_to_draw(given)
        counts, sizes = labels.bincount(), {}
        left = counts
        for name in (
            HELD_OUT
        ):  # at least one image of each class for each split, as long as one stays for training
            wanted = (counts * shares[name]).round().long().clamp_min(int(shares[name] > 0))
            sizes[name] = wanted.minimum(left - 1).clamp_min(0)
            left = left - sizes[name]
        sizes["train"] = left
        parts = split_by_class(labels, [size.tolist() for size in sizes.values()], self.seed)
        return dict(zip(sizes, parts, strict=True))

    def _index_of(self, name: str, where: str) -> int:
        names = self.class_names or []
        matches = [k for k, known in enumerate(names) if as_seen(known) == as_seen(name)]
        matches = matches or [k for k, known in enumerate(names) if folded(known) == folded(name)]
        if len(matches) != 1:
            raise UsageError(
                f"{where}: the class {name!r} is not among those trained on, {names}. Rename or remove it."
            )
        return matches[0]

    def _loader(self, dataset: Dataset, **options: Any) -> DataLoader:
        workers = self.num_workers
        return DataLoader(
            dataset,
            batch_size=self.batch_size,
            num_workers=workers,
            persistent_workers=workers > 0,
            **options,
        )


def _units(dataset: ImageSet) -> list[str]:
    """Return what keeps each image in one split with others: its patient, or else the file that its links lead to."""
    return [
        os.path.realpath(entry.image) if entry.unit is None else entry.unit
        for entry in dataset.entries
    ]


def _warn_of_several_classes(entries: list[Entry], contents: list[int]) -> None:
    """Warn of one image in several classes, whether it was linked or copied."""
    first: dict[int, Entry] = {}
    for entry, content in zip(entries, contents, strict=True):
        if folded((other := first.setdefault(content, entry)).label) != folded(entry.label):
            warnings.warn(
                f"{other.name} and {entry.name} are one file in two classes, so each counts as a mistake for the "
                f"other. Remove one, or if an image may have several labels, {SEVERAL_LABELS}.",
                stacklevel=1,
            )
            return
