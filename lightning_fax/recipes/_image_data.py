"""What the DataModules for the user's own files share: held-out splits, loaders, and class names that travel."""

import math
import re
import warnings
import weakref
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
from lightning_fax.recipes._following import Origin, data_state_of
from lightning_fax.recipes._image_files import RESIZE_MODES, loses_much_to_crop, upright_size
from lightning_fax.recipes._image_set import Entry, ImageSet
from lightning_fax.recipes._image_split import Drawing, ImageSplit
from lightning_fax.recipes._listing import as_seen, folded

_SIZES_READ = 100  # images whose shape is looked at before training
# These hold where neither the user nor a checkpoint says otherwise.
_DEFAULTS = {"image_size": 224, "resize": "squash", "flip": False, "stable_split": True}


def image_state_keys(checkpoint: Mapping[str, Any]) -> list[str]:
    """Return the keys under which a checkpoint holds the state of an ``ImageData``, whatever its class was called."""
    return [
        key
        for key, state in checkpoint.items()
        if isinstance(state, dict) and state.keys() >= {"splits", "class_names", "image_size"}
    ]


class ImageData(LightningDataModule, ABC):
    """The base of the DataModules for the user's own images.

    A setting that is left at None is that of the checkpoint or the trained ``ImageClassifier``, if there is one.

    Args:
        image_size: The side of the square that each image is scaled to. By default 224.
        resize: How an image becomes square: "squash" it (the default), "pad" it with black, or "crop" its centre.
        flip: Mirror training images at random. It is off by default, since one class may be another's mirror image.
            It is refused for classes named left and right.
        val_share: The share of each class to hold out for validation, where no validation images are given.
        test_share: The same for testing.
        batch_size: The number of images in a batch.
        num_workers: Loader processes.
        seed: Decides which images are held out, unless a checkpoint has decided that already.
        stable_split: Choose each image's split by a hash of its bytes or its patient, so that it keeps that split when
            images are added and a new model is trained. The shares then hold on average, and not exactly. It is on by
            default.
    """

    multilabel = False  # whether an image may have several labels
    _splits_share_a_folder = False  # so that one name is one image
    image_size: int
    resize: str
    flip: bool
    stable_split: bool

    def __init__(
        self,
        *,
        image_size: int | None = None,
        resize: str | None = None,
        flip: bool | None = None,
        val_share: float = 0.15,
        test_share: float = 0.15,
        batch_size: int = 32,
        num_workers: int = 0,
        seed: int = 0,
        stable_split: bool | None = None,
    ) -> None:
        super().__init__()
        settings = {
            "image_size": None if image_size is None else count("image_size", image_size),
            "resize": None if resize is None else choice("resize", resize, RESIZE_MODES),
            "flip": flip,
            "stable_split": stable_split,
        }
        self._chosen = {name: value for name, value in settings.items() if value is not None}
        vars(self).update(_DEFAULTS | self._chosen)
        self.batch_size = count("batch_size", batch_size)
        self.num_workers = count("num_workers", num_workers, low=0)
        self.seed = seed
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
        self._followed: dict[str, Any] | None = None  # the state that a model last brought along
        self._doubts: list[
            str
        ] = []  # why the classes that `setup` found may not be what was meant
        self.left_out: dict[str, str] = {}  # a sentence for each split that had learned images

    def setup(self, stage: str) -> None:
        self._follow_model()

    @abstractmethod
    def _is_given(self, split: str) -> bool:
        """Return whether the user has set images aside for ``split``."""

    @abstractmethod
    def _listed(self, split: str) -> list[Entry]:
        """Return the images given for ``split``, in an order that depends on their names alone."""

    def _images(self, split: str, augment: bool) -> ImageSet:
        entries = self._listed(split)
        if split != "train":
            entries = self._unlearned(split, entries)
        return ImageSet(
            entries,
            self._targets(entries),
            self.class_names or [],
            self.image_size,
            augment,
            augment and self._may_flip(),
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
            self._describe_crops()
        # BatchNorm cannot train on a last batch of one image. Each rank batches its own share.
        share = math.ceil(len(dataset) / (self.trainer.world_size if self.trainer else 1))
        lone_last = share % self.batch_size == 1 and share > 1
        return self._loader("train", dataset, shuffle=True, drop_last=lone_last)

    def val_dataloader(self) -> DataLoader:
        return self._loader("val", self._split("val"))

    def test_dataloader(self) -> DataLoader:
        return self._loader("test", self._split("test"))

    def predict_dataloader(self) -> DataLoader:
        return self.test_dataloader()

    def state_dict(self) -> dict[str, Any]:
        settings = {name: getattr(self, name) for name in ("class_names", *_DEFAULTS)}
        return stamped(settings | self._image_split.state_dict())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        state = migrated("ImageData", state_dict)
        self.class_names = state["class_names"]
        self._stored_names = list(self.class_names or ())
        self._image_split = ImageSplit.from_state(state)
        vars(self).update({name: state[name] for name in _DEFAULTS} | self._chosen)
        for name in ("image_size", "resize"):
            if state[name] != getattr(self, name):
                warnings.warn(
                    f"The checkpoint was trained with `{name}` {state[name]}, and this run has "
                    f"{getattr(self, name)}. Leave it out, unless you mean to change it.",
                    stacklevel=1,
                )

    def follow(self, state: dict[str, Any] | None) -> None:
        """Take the split, the classes and the settings that a model was trained with, unless that has been done."""
        if state is not None and state is not self._followed:
            self._followed = state
            self.load_state_dict(state)

    def state_for_model(self) -> dict[str, Any]:
        """Return the state for a model that trains on this data to carry along."""
        self._followed = self.state_dict()
        return self._followed

    def state_key_in(self, checkpoint: Mapping[str, Any]) -> str | None:
        """Return the key of the checkpoint's split and classes, which any class of image data may have stored.

        Lightning looks only under this class's own name. Whoever starts from a checkpoint loads this state, so that no
        image that the model was trained on is held out.
        """
        keys = image_state_keys(checkpoint)
        own = type(self).__qualname__
        return own if own in keys else next(iter(keys), None)

    def _follow_model(self) -> None:
        self.follow(data_state_of(getattr(self.trainer, "lightning_module", None)))

    def _may_flip(self) -> bool:
        """Return whether to mirror training images, which is never right for classes named left and right."""
        names = self.class_names or ()
        sides = [
            next((name for name in names if re.search(f"(?<![a-z]){side}", name.lower())), None)
            for side in ("left", "right")
        ]
        if all(sides) and self._chosen.get("flip"):
            raise UsageError(
                f"`flip` mirrors training images at random, so {sides[0]!r} cannot be told from "
                f"{sides[1]!r}. Set the data's `flip: false`."
            )
        return self.flip and not all(sides)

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
        self._follow_model()
        if self._doubts and not self._stored_names:  # a checkpoint has settled its classes
            raise UsageError(self._doubts[0])
        if split != "train" and self._is_given(split):
            with suppress(UsageError):  # a test needs no training images
                self._image_split.assign(self._images("train", augment=False), self._drawing())
            return self._images(split, augment=False)

        images = self._images("train", augment=split == "train")
        drawing = self._drawing()
        if split == "train":
            self._image_split.release(images.entries, drawing.given)
        splits = self._image_split.assign(images, drawing)
        rows = [row for row, found in enumerate(splits) if found == split]
        if split != "train" and (rows or self.shares[split]):
            kept = set(self._unlearned(split, [images.entries[row] for row in rows]))
            rows = [row for row in rows if images.entries[row] in kept]
        return Subset(images, rows)

    def _drawing(self) -> Drawing:
        given = [name for name in self.shares if self._is_given(name)]
        return Drawing(self.shares, given, self.seed, self.stable_split)

    def _unlearned(self, split: str, entries: list[Entry]) -> list[Entry]:
        """Return the held-out images that are no training images, nor in a test the validation images."""
        earlier = ["train", "val"] if split == "test" else ["train"]
        validation = []
        if split == "test" and self._is_given("val"):
            with suppress(UsageError):  # a test needs no validation images
                validation = self._listed("val")
        # Validation images without training images are from a new source, which may reuse names.
        # The oldest checkpoints know an image by nothing else.
        is_new = split == "val" and not self._is_given("train") and self._image_split.contents
        by_name = self._splits_share_a_folder and not is_new
        kept = self._image_split.unseen(entries, earlier, validation, by_name)
        uses = "training or validation" if split == "test" else "training"
        if not kept:
            raise UsageError(
                f"No image is left for `{split}` that is not used in {uses}. Give it images of "
                "its own."
            )
        if len(kept) == len(entries):
            self.left_out.pop(split, None)
            return kept
        example = min(set(entries) - set(kept), key=lambda entry: entry.name)
        patients = "" if example.unit is None else ", or share `keep_together` with one that is"
        sentence = (
            f"{len(entries) - len(kept):,} of the {len(entries):,} `{split}` images are left out, "
            f"such as {example.name}. They are also used in {uses}{patients}."
        )
        if self.left_out.get(split) != sentence:
            self.left_out[split] = sentence
            rank_zero_info(sentence)
        return kept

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

    def _loader(self, split: str, dataset: Dataset, **options: Any) -> DataLoader:
        loader = DataLoader(
            dataset,
            batch_size=self.batch_size,
            num_workers=self.num_workers,
            persistent_workers=self.num_workers > 0,
            **options,
        )
        vars(dataset)["image_origin"] = Origin(self, split, weakref.ref(loader), self._followed)
        return loader
