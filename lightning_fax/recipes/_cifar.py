"""CIFAR-10 and CIFAR-100 (Krizhevsky, 2009), whole or long-tailed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision import datasets

from lightning_fax._util.checks import UsageError, count, positive
from lightning_fax.recipes._augment import Views, normalize, weak_view
from lightning_fax.recipes._long_tail import split_by_class, tail_sizes

_SOURCES = {10: datasets.CIFAR10, 100: datasets.CIFAR100}


@dataclass
class Images(Dataset):
    """8-bit images in one tensor. Without ``targets``, an item is the bare image."""

    images: Tensor
    targets: Tensor | None
    transform: Callable[[Tensor], Any]

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> Any:
        image = self.transform(self.images[index])
        return image if self.targets is None else (image, self.targets[index])


class CIFAR(LightningDataModule):
    """A DataModule for CIFAR-10 or CIFAR-100. Batches are ``(images, labels)``.

    Training images are shifted by up to 4 pixels and flipped at random. All images are scaled to [-2, 2]. Nothing is
    downloaded or read until a Trainer needs it.

    Args:
        root: The folder in which torchvision finds the data, or to which it downloads them.
        num_classes: 10 or 100.
        train_file: An .npz file to read in place of the download. It holds ``images`` (N, 32, 32, 3) with values from
            0 to 255, their ``labels``, and the names of the ``classes``.
        test_file: The same for the test images.
        val_size: How many test images to move to the validation set. They are the first ones of each class, in equal
            numbers.
        batch_size: The number of images in a batch.
        num_workers: The number of processes that load batches.

    Raises:
        ValueError: If ``num_classes`` is not 10 or 100. In ``setup``, if a file cannot be read, has another number of
            classes, or has too few images for ``val_size``.

    Examples:
        >>> data = CIFAR("data", num_classes=100, val_size=5000)
    """

    _flip = True  # a subclass for images that must not be mirrored turns it off

    def __init__(
        self,
        root: str = "data",
        *,
        num_classes: int = 10,
        train_file: str | None = None,
        test_file: str | None = None,
        val_size: int = 0,
        batch_size: int = 128,
        num_workers: int = 0,
    ) -> None:
        super().__init__()
        if num_classes not in (10, 100):
            raise UsageError(f"CIFAR has 10 or 100 classes, but `num_classes` is {num_classes!r}.")
        self.root = root
        self.num_classes = num_classes
        self.files = {"train": train_file, "test": test_file}
        self.val_size = count("val_size", val_size, low=0)
        self.batch_size = batch_size
        self.num_workers = num_workers
        self.class_names: list[str] | None = None

    def prepare_data(self) -> None:
        if None in self.files.values():
            _SOURCES[self.num_classes](self.root, train=False, download=True)

    def setup(self, stage: str) -> None:
        images, labels = self._load("test")
        val_sizes = [self.val_size // self.num_classes] * self.num_classes
        rest = (labels.bincount(minlength=self.num_classes) - val_sizes[0]).clamp_min(0)
        val, test = split_by_class(labels, [val_sizes, rest.tolist()], seed=None)
        self.val_set = Images(images[val], labels[val], normalize)
        self.test_set = Images(images[test], labels[test], normalize)
        if stage == "fit":
            self._set_training(*self._load("train"))

    def train_dataloader(self) -> Any:
        return self._loader(self.train_set, self.batch_size, train=True)

    def val_dataloader(self) -> Any:
        return self._loader(self.val_set, self.batch_size) if len(self.val_set) else []

    def test_dataloader(self) -> DataLoader:
        return self._loader(self.test_set, self.batch_size)

    def _set_training(self, images: Tensor, labels: Tensor) -> None:
        self.train_set = Images(images, labels, partial(weak_view, flip=self._flip))

    def _load(self, split: str) -> tuple[Tensor, Tensor]:
        """Return the images and the labels of "train" or "test", and take the class names from them."""
        file = self.files[split]
        if file is None:
            source = _SOURCES[self.num_classes](self.root, train=split == "train")
            images, labels, names = source.data, source.targets, source.classes
        else:
            try:
                with np.load(file) as arrays:
                    images, labels = arrays["images"], arrays["labels"]
                    names = arrays["classes"].tolist()
            except (OSError, KeyError, ValueError) as error:
                raise UsageError(
                    f"{file} must be an .npz file with `images`, `labels` and `classes`: {error}"
                ) from error
        if len(names) != self.num_classes:
            raise UsageError(
                f"{file} has {len(names)} classes, but `num_classes` is {self.num_classes}."
            )
        self.class_names = list(names)
        return torch.as_tensor(images).permute(0, 3, 1, 2), torch.as_tensor(labels).long()

    def _loader(self, dataset: Dataset, batch_size: int, train: bool = False) -> DataLoader:
        return DataLoader(
            dataset,
            batch_size=batch_size,
            shuffle=train,
            num_workers=self.num_workers,
            persistent_workers=self.num_workers > 0,
        )


class LongTailedCIFAR(CIFAR):
    """A DataModule for CIFAR whose training classes shrink from the first to the last, by a constant factor.

    It can set further training images aside as an unlabeled pool. The labelled, unlabeled, validation and test images
    never overlap. After ``setup("fit")``, the attribute ``train_counts`` has each class's number of labelled images,
    and ``unlabeled`` is the pool.

    Args:
        root: The folder in which torchvision finds the data, or to which it downloads them.
        imbalance: The size of the first class divided by that of the last, in the labelled images.
        largest: The first class's number of labelled images. By default, all that are not in the pool.
        unlabeled_largest: The number of images of the pool's largest class. With 0 there is no pool.
        unlabeled_imbalance: The pool's ``imbalance``, which by default is that of the labelled images. With 1 the pool
            is balanced, and with 0.01 its last class is a hundred times as large as its first.
        unlabeled_ratio: For ``FixMatch``: how many pool images a training batch has for each labelled one. With 0,
            training batches are ``(images, labels)``.
        val_size: How many test images to move to the validation set, in equal numbers from each class.
        seed: Decides which images are labelled and which are in the pool. Keep it, and the sizes, the same between
            training and fine-tuning.
        **options: The other arguments of ``CIFAR``.

    Raises:
        ValueError: If ``unlabeled_ratio`` is set without a pool. In ``setup``, if a class has fewer images than are
            asked for, or the last class would get none.

    Examples:
        >>> data = LongTailedCIFAR(imbalance=100, largest=1500, unlabeled_largest=3000)  # the SelMix paper's split
    """

    def __init__(
        self,
        root: str = "data",
        *,
        imbalance: float = 100,
        largest: int | None = None,
        unlabeled_largest: int = 0,
        unlabeled_imbalance: float | None = None,
        unlabeled_ratio: int = 0,
        val_size: int = 5000,
        seed: int = 0,
        **options: Any,
    ) -> None:
        super().__init__(root, val_size=val_size, **options)
        if unlabeled_ratio and not unlabeled_largest:
            raise UsageError("`unlabeled_ratio` needs a pool. Set `unlabeled_largest` too.")
        self.imbalance = imbalance
        self.largest = largest
        self.unlabeled_largest = unlabeled_largest
        self.unlabeled_imbalance = imbalance
        if unlabeled_imbalance is not None:
            self.unlabeled_imbalance = positive("unlabeled_imbalance", unlabeled_imbalance)
        self.unlabeled_ratio = unlabeled_ratio
        self.seed = seed
        self.unlabeled: Images | None = None

    def train_dataloader(self) -> Any:
        labelled = super().train_dataloader()
        if not self.unlabeled_ratio or self.unlabeled is None:
            return labelled
        views = Images(self.unlabeled.images, None, Views(self._flip))
        return {
            "labelled": labelled,
            "unlabeled": self._loader(views, self.batch_size * self.unlabeled_ratio, True),
        }

    def _set_training(self, images: Tensor, labels: Tensor) -> None:
        pool_sizes = self._pool_sizes()
        largest = self.largest or int((labels == 0).sum()) - pool_sizes[0]
        self.train_counts = tail_sizes(largest, self.imbalance, self.num_classes)
        rows, pool = split_by_class(labels, [self.train_counts, pool_sizes], self.seed)
        super()._set_training(images[rows], labels[rows])
        if self.unlabeled_largest:
            self.unlabeled = Images(images[pool], None, self.train_set.transform)

    def _pool_sizes(self) -> list[int]:
        if not self.unlabeled_largest:
            return [0] * self.num_classes
        imbalance = self.unlabeled_imbalance
        sizes = tail_sizes(self.unlabeled_largest, max(imbalance, 1 / imbalance), self.num_classes)
        return sizes if imbalance >= 1 else sizes[::-1]
