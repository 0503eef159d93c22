"""What the DataModules for the user's own files share: held-out splits, loaders, and class names that travel."""

import hashlib
import os
import warnings
from abc import ABC, abstractmethod
from collections import Counter
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Subset

from lightning_fax._core.checks import UsageError, count, format_version, fraction
from lightning_fax.recipes._image_set import Entry, ImageSet
from lightning_fax.recipes._listing import as_seen, folded
from lightning_fax.recipes._long_tail import split_by_class

_FORMAT_VERSION = 1
HELD_OUT = ("val", "test")
_SPLITS = ("train", *HELD_OUT)


class ImageData(LightningDataModule, ABC):
    """The base of the DataModules for the user's own images.

    Args:
        image_size: The side of the square that each image is cropped and scaled to.
        flip: Mirror training images at random.
        val_share: The share of each class to hold out for validation, where no validation images are given.
        test_share: The same for testing.
        batch_size: Images a batch.
        num_workers: Loader processes.
        seed: Decides which images are held out, unless a checkpoint has decided that already.
    """

    def __init__(
        self,
        *,
        image_size: int = 224,
        flip: bool = True,
        val_share: float = 0.15,
        test_share: float = 0.15,
        batch_size: int = 32,
        num_workers: int = 0,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.image_size, self.flip, self.seed = count("image_size", image_size), flip, seed
        self.batch_size, self.num_workers = batch_size, num_workers
        self.shares = {"val": fraction("val_share", val_share), "test": fraction("test_share", test_share)}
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
        example = {entry.label: entry.image for entry in entries}
        indices = {label: self._index_of(label, str(image)) for label, image in example.items()}
        targets = [indices[entry.label] for entry in entries]
        return ImageSet(entries, targets, self.class_names or [], self.image_size, augment, self.flip)

    def train_dataloader(self) -> DataLoader:
        dataset = self._split("train")
        lone_last = len(dataset) % self.batch_size == 1 and len(dataset) > 1  # type: ignore[arg-type]
        return self._loader(dataset, shuffle=True, drop_last=lone_last)  # BatchNorm cannot train on one image

    def val_dataloader(self) -> DataLoader:
        return self._loader(self._split("val"))

    def test_dataloader(self) -> DataLoader:
        return self._loader(self._split("test"))

    def predict_dataloader(self) -> DataLoader:
        return self.test_dataloader()

    def state_dict(self) -> dict[str, Any]:
        splits = {name: torch.tensor([key for key, at in self._splits.items() if at == name]) for name in _SPLITS}
        stored = {"class_names": self.class_names, "image_size": self.image_size, "splits": splits}
        return {"format_version": _FORMAT_VERSION, **stored}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        format_version(type(self).__name__, state_dict, _FORMAT_VERSION)
        self.class_names = state_dict["class_names"]
        self._splits = {key: name for name, keys in state_dict["splits"].items() for key in keys.tolist()}
        if state_dict["image_size"] != self.image_size:
            warnings.warn(
                f"The checkpoint was trained with `image_size` {state_dict['image_size']}, and this run has "
                f"{self.image_size}. Use the same size, unless you mean to change it.",
                stacklevel=1,
            )

    def _fine_tune_from(self, checkpoint: dict[str, Any]) -> None:
        """``init_from`` loads no DataModule's state, but held-out images must stay those that were not trained on."""
        if (stored := checkpoint.get(type(self).__qualname__)) is not None:
            names = self.class_names
            self.load_state_dict(stored)
            self.class_names = names

    def _split(self, split: str) -> Dataset:
        if split != "train" and self._is_given(split):
            return self._images(split, augment=False)
        dataset = self._images("train", augment=split == "train")
        keys = [int.from_bytes(hashlib.blake2b(os.fsencode(name), digest_size=7).digest()) for name in dataset.names]
        self._assign(keys, dataset)
        rows = [row for row, key in enumerate(keys) if self._splits[key] == split]
        if not rows and split != "train" and self.shares[split]:
            raise UsageError(f"No image is left for `{split}` that is not trained on. Give it images of its own.")
        return Subset(dataset, rows)

    def _assign(self, keys: list[int], dataset: ImageSet) -> None:
        """Split the images that have no split yet. The others keep theirs, whatever was added or removed since."""
        given = [name for name in HELD_OUT if self._is_given(name)]
        self._splits.update({key: "train" for key in keys if self._splits.get(key) in given})
        units = [key if entry.unit is None else entry.unit for key, entry in zip(keys, dataset.entries, strict=True)]
        split_of: dict[int | str, str] = {}
        for key, unit in zip(keys, units, strict=True):
            if key in self._splits and split_of.setdefault(unit, self._splits[key]) != self._splits[key]:
                raise UsageError(
                    f"The checkpoint has images of {unit!r} in both {split_of[unit]} and {self._splits[key]}, so its "
                    "held-out scores are too good. Train again with `keep_together`."
                )
        frequency, rarest = Counter(dataset.targets), dict[int | str, int]()
        for unit, label in zip(units, dataset.targets, strict=True):
            if unit not in split_of:  # a unit of several classes counts for its rarest
                rarest[unit] = min(rarest.get(unit, label), label, key=frequency.__getitem__)
        if new := list(rarest):
            for name, part in self._draw(torch.tensor(list(rarest.values())), given).items():
                split_of.update({new[row]: name for row in part.tolist()})
        self._splits.update({key: split_of[unit] for key, unit in zip(keys, units, strict=True)})

    def _draw(self, labels: Tensor, given: list[str]) -> dict[str, Tensor]:
        shares = {name: 0.0 if name in given else self.shares[name] for name in HELD_OUT}
        counts, sizes = labels.bincount(), {}
        left = counts
        for name in HELD_OUT:  # at least one image of each class for each split, as long as one stays for training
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
            dataset, batch_size=self.batch_size, num_workers=workers, persistent_workers=workers > 0, **options
        )
