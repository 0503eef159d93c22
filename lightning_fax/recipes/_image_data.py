"""What the DataModules for the user's own files share: held-out splits, loaders, and class names that travel."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader, Dataset, Subset

from lightning_fax._checks import UsageError, count, format_version, fraction
from lightning_fax.recipes._long_tail import split_by_class

_FORMAT_VERSION = 1
HELD_OUT = ("val", "test")


class ImageData(LightningDataModule, ABC):
    """The base of the DataModules for the user's own images.

    Args:
        image_size: The side of the square that each image is cropped and scaled to.
        flip: Mirror training images at random.
        val_share: The share of each class to hold out for validation, where no validation images are given.
        test_share: The same for testing.
        batch_size: Images a batch.
        num_workers: Loader processes.
        seed: Decides which images are held out.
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

    @abstractmethod
    def _is_given(self, split: str) -> bool:
        """Whether the user has set images aside for ``split``."""

    @abstractmethod
    def _images(self, split: str, augment: bool) -> Any:
        """Return the images given for ``split``, as a data set with ``targets`` that index ``class_names``."""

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
        return {"format_version": _FORMAT_VERSION, "class_names": self.class_names, "held_out": self._held_out()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        format_version(type(self).__name__, state_dict, _FORMAT_VERSION)
        now, then = self._held_out(), state_dict["held_out"]
        if any(now[split] for split in HELD_OUT) and now != then:
            raise UsageError(
                f"The checkpoint's run held out {then} of the training images, and this one would take {now}, some "
                "of which the model has trained on. Use the same settings, or give images of their own to both splits."
            )
        self.class_names = state_dict["class_names"]

    def _held_out(self) -> dict[str, float]:
        return {
            "seed": self.seed,
            **{split: 0.0 if self._is_given(split) else self.shares[split] for split in HELD_OUT},
        }

    def _split(self, split: str) -> Dataset:
        if split != "train" and self._is_given(split):
            return self._images(split, augment=False)
        dataset, shares = self._images("train", augment=split == "train"), self._held_out()
        labels = torch.as_tensor(dataset.targets)
        left, sizes = labels.bincount(), {}
        for name in HELD_OUT:  # at least one image of each class for each split, as long as one stays for training
            wanted = (labels.bincount() * shares[name]).round().long().clamp_min(int(shares[name] > 0))
            sizes[name] = wanted.minimum(left - 1).clamp_min(0)
            left = left - sizes[name]
        sizes["train"] = left
        parts = split_by_class(labels, [size.tolist() for size in sizes.values()], self.seed)
        return Subset(dataset, dict(zip(sizes, parts, strict=True))[split].tolist())

    def _index_of(self, name: str, where: str) -> int:
        names = self.class_names or []
        matches = [k for k, known in enumerate(names) if known == name]
        matches = matches or [k for k, known in enumerate(names) if known.casefold() == name.casefold()]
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
