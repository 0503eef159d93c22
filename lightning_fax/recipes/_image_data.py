"""What the DataModules for the user's own files share: held-out splits, loaders, and class names that travel."""

import math
import re
import warnings
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import rank_zero_info
from torch.utils.data import DataLoader, Dataset, Subset

from lightning_fax._stored import migrated, stamped
from lightning_fax._util.checks import UsageError, choice, count, fraction
from lightning_fax.recipes._image_files import RESIZE_MODES, loses_much_to_crop, upright_size
from lightning_fax.recipes._image_set import Entry, ImageSet
from lightning_fax.recipes._image_split import Drawing, ImageSplit
from lightning_fax.recipes._listing import as_seen, folded

_SIZES_READ = 100  # images whose shape is looked at before training


def image_state_keys(checkpoint: Mapping[str, Any]) -> list[str]:
    """Return the keys under which a checkpoint holds the state of an ``ImageData``, whatever its class was called."""
    return [
        key
        for key, state in checkpoint.items()
        if isinstance(state, dict) and state.keys() >= {"splits", "class_names", "image_size"}
    ]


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

    multilabel = False  # whether an image may have several labels
    _splits_share_a_folder = False  # so that one name is one image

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
        self.image_size = count("image_size", image_size)
        self.resize = choice("resize", resize, RESIZE_MODES)
        self.flip = flip
        self.batch_size = count("batch_size", batch_size)
        self.num_workers = count("num_workers", num_workers, low=0)
        self.seed = seed
        self.stable_split = stable_split
        self.shares = {
            "val": fraction("val_share", val_share),
            "test": fraction("test_share", test_share),
        }
        if sum(self.shares.values()) >= 1:
            raise UsageError("`val_share` and `test_share` leave no training images. Lower them.")
        self.class_names: list[str] | None = None
        self._stored_names: list[str] = []  # a checkpoint's classes
        self._image_split = ImageSplit()
        self._is_described = False

    @abstractmethod
    def _is_given(self, split: str) -> bool:
        """Return whether the user has set images aside for ``split``."""

    @abstractmethod
    def _listed(self, split: str) -> list[Entry]:
        """Return the images given for ``split``, in an order that depends on their names alone."""

    def _images(self, split: str, augment: bool) -> ImageSet:
        entries = self._listed(split)
        return ImageSet(
            entries,
            self._targets(entries),
            self.class_names or [],
            self.image_size,
            augment,
            self.flip,
            resize=self.resize,
        )

    def _targets(self, entries: list[Entry]) -> Any:
        example = {entry.label: entry.image for entry in entries}
        indices = {label: self._index_of(label, str(image)) for label, image in example.items()}
        return [indices[entry.label] for entry in entries]

    def train_dataloader(self) -> DataLoader:
        dataset = self._split("train")
        if self.trainer is not None and self.trainer.state.fn == "fit" and not self._is_described:
            self._is_described = True
            self._describe_flips()
            self._describe_crops()
        # BatchNorm cannot train on a last batch of one image. Each rank batches its own share.
        share = math.ceil(len(dataset) / (self.trainer.world_size if self.trainer else 1))
        lone_last = share % self.batch_size == 1 and share > 1
        return self._loader(dataset, shuffle=True, drop_last=lone_last)

    def val_dataloader(self) -> DataLoader:
        return self._loader(self._split("val"))

    def test_dataloader(self) -> DataLoader:
        return self._loader(self._split("test"))

    def predict_dataloader(self) -> DataLoader:
        return self.test_dataloader()

    def state_dict(self) -> dict[str, Any]:
        settings = {
            "class_names": self.class_names,
            "image_size": self.image_size,
            "resize": self.resize,
        }
        return stamped(settings | self._image_split.state_dict())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state = migrated("ImageData", state_dict)
        self.class_names = state["class_names"]
        self._stored_names = list(self.class_names or ())
        self._image_split = ImageSplit.from_state(state)
        for name in ("image_size", "resize"):
            if state[name] != getattr(self, name):
                warnings.warn(
                    f"The checkpoint was trained with `{name}` {state[name]}, and this run has "
                    f"{getattr(self, name)}. Use the same, unless you mean to change it.",
                    stacklevel=1,
                )

    def state_key_in(self, checkpoint: Mapping[str, Any]) -> str | None:
        """Return the key of the checkpoint's split and classes, which any class of image data may have stored.

        Lightning looks only under this class's own name. Whoever starts from a checkpoint loads this state, so that no
        image that the model was trained on is held out.
        """
        keys = image_state_keys(checkpoint)
        own = type(self).__qualname__
        return own if own in keys else next(iter(keys), None)

    def _describe_flips(self) -> None:
        """Say what flips hide from the model, since no score would show the cause."""
        if not self.flip:
            return
        effect = "Training mirrors images at random, so left cannot be told from right"
        way_out = "the data's `flip: false`."
        for name in self.class_names or ():
            if re.search("(?<![a-z])(left|right)", name.lower()):
                message = f"{effect}, and a class is named {name!r}. Set {way_out}"
                warnings.warn(message, stacklevel=1)
                return
        rank_zero_info(f"{effect}. For classes such as hands, arrows or letters, set {way_out}")

    def _describe_crops(self) -> None:
        if self.resize != "crop":
            return
        entries = self._listed("train")
        are_long = []
        for entry in entries[:: len(entries) // _SIZES_READ + 1]:
            with suppress(UsageError):  # it is refused by name when it is loaded
                are_long.append(loses_much_to_crop(upright_size(entry.image)))
        if sum(are_long) > 0.1 * len(are_long):
            warnings.warn(
                f"About {sum(are_long) / len(are_long):.0%} of the images are so tall or wide "
                "that cropping them to a square cuts more than a third away. To keep all of each, "
                "set the data's `resize` to pad or squash.",
                stacklevel=1,
            )

    def _stored_or(self, found: list[str]) -> list[str]:
        """Return the checkpoint's classes if each one found is among them. The others have no images now."""
        fits = Counter(map(folded, found)) <= Counter(map(folded, self._stored_names))
        return list(self._stored_names) if fits and self._stored_names else found

    def _split(self, split: str) -> ImageSet | Subset:
        if split != "train" and self._is_given(split):
            images = self._images(split, augment=False)
            if not self._image_split.contents:
                with suppress(UsageError):  # a test needs no training images
                    self._split("train")
            self._image_split.warn_of_trained(split, images.entries, self._splits_share_a_folder)
            return images

        images = self._images("train", augment=split == "train")
        given = [name for name in self.shares if self._is_given(name)]
        drawing = Drawing(self.shares, given, self.seed, self.stable_split)
        splits = self._image_split.assign(images, drawing)
        rows = [row for row, found in enumerate(splits) if found == split]
        if split != "train":
            if not rows and self.shares[split]:
                raise UsageError(
                    f"No image is left for `{split}` that is not trained on. Give it images of "
                    "its own."
                )
            held_out = [images.entries[row] for row in rows]
            self._image_split.warn_of_trained(split, held_out, self._splits_share_a_folder)
        return Subset(images, rows)

    def _index_of(self, name: str, where: str) -> int:
        names = self.class_names or []
        matches = [k for k, known in enumerate(names) if as_seen(known) == as_seen(name)]
        matches = matches or [k for k, known in enumerate(names) if folded(known) == folded(name)]
        if len(matches) != 1:
            raise UsageError(
                f"{where}: the class {name!r} is not among those trained on, {names}. Rename or "
                "remove it."
            )
        return matches[0]

    def _loader(self, dataset: Dataset, **options: Any) -> DataLoader:
        return DataLoader(
            dataset,
            batch_size=self.batch_size,
            num_workers=self.num_workers,
            persistent_workers=self.num_workers > 0,
            **options,
        )
