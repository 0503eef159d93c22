"""Folders of images, one subfolder a class."""

import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightning_fax._util.checks import UsageError
from lightning_fax.recipes._image_data import ImageData
from lightning_fax.recipes._image_set import Entry
from lightning_fax.recipes._listing import (
    SPLIT_NAMES,
    as_seen,
    clean,
    existing_folder,
    images_under,
    is_image_file,
    is_visible,
    look_alikes,
)


class ImageFolders(ImageData):
    """Images in one subfolder a class. The training folder, or a checkpoint, fixes the classes and their order.

    A class may be missing from the other folders, or have another letter case there. A folder without images is no
    class, unless a checkpoint has it. Training folders that may be one class (``Cat`` and ``cat``, ``1`` and ``01``)
    are refused, as are split folders in the place of classes. Images outside the class folders, and one file in two
    classes, get a warning.

    JPEG, PNG, BMP, GIF, TIFF, WebP, AVIF, PPM and PGM files are read, and HEIC with ``pillow-heif``. Links are
    followed, and hidden files and system folders are skipped. Images become RGB with their EXIF rotation applied.
    Transparent parts are read as white, and an image that would then be blank is refused. 16-bit images are scaled from
    their full range, so stretch 12-bit data first. 32-bit and corrupt images are refused.

    Args:
        train: The training folder. It may be left out when a checkpoint is tested on a `test` folder.
        val: The validation folder, which may lack classes. By default, a share of `train` is held out.
        test: The same for testing.
        options: Those of ``ImageData``, such as `image_size`, `resize`, `flip` and `batch_size`.

    Raises:
        ValueError: In `setup`, if a folder is missing or has an unknown class. The message names it.

    Examples:
        >>> import pathlib, tempfile
        >>> from PIL import Image
        >>> root = pathlib.Path(tempfile.mkdtemp())
        >>> for k in range(20):
        ...     (folder := root / ("cat", "dog")[k % 2]).mkdir(exist_ok=True)
        ...     Image.new("L", (8, 8), 10 * k).save(folder / f"{k}.png")
        >>> data = ImageFolders(str(root), image_size=8)
        >>> data.setup("fit")
        >>> list(data.class_names)
        ['cat', 'dog']
    """

    def __init__(
        self,
        train: str | None = None,
        *,
        val: str | None = None,
        test: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.folders = {"train": train, "val": val, "test": test}

    def setup(self, stage: str) -> None:
        super().setup(stage)
        train = self.folders["train"]
        has_training = train is not None and Path(train).expanduser().exists()
        if stage == "fit" or (self.class_names is None and has_training):
            root = self._folder("train")
            entries = self._listed("train")
            found = _classes(root, entries)
            self._doubts = [
                *_lone_splits(root, entries),
                *look_alikes(found, "merge their folders"),
            ]
            self.class_names = self._stored_or(found)

    def _is_given(self, split: str) -> bool:
        return self.folders[split] is not None

    def _listed(self, split: str) -> list[Entry]:
        root = self._folder(split)
        entries = [
            Entry(clean(name), root / name, None, clean(name.partition("/")[0]), split)
            for name in images_under(root)
            if "/" in name
        ]
        if not entries:
            raise UsageError(
                f"{root} has no images in class subfolders. Put each image in a folder named for "
                "its class."
            )
        names = filter(is_visible, os.listdir(root))
        loose = [name for name in names if is_image_file(name) and (root / name).is_file()]
        if loose:
            warnings.warn(
                f"{len(loose):,} images in {root} are in no class's subfolder, and are left out.",
                stacklevel=1,
            )
        return sorted(entries, key=lambda entry: (entry.label, entry.name.rpartition("/")))

    def _folder(self, split: str) -> Path:
        if (path := self.folders[split]) is None:
            raise UsageError(
                f"ImageFolders needs `{split}`, a folder with one subfolder of images for each "
                "class."
            )
        return existing_folder(path)


def _classes(root: Path, entries: list[Entry]) -> list[str]:
    labels = sorted({entry.label for entry in entries})
    with_own_images = {entry.label for entry in entries if entry.name.count("/") == 1}
    if len(labels) < 2 or _are_splits(labels, with_own_images):
        raise UsageError(
            f"{root} must hold a subfolder of images for each of two or more classes, but holds "
            f"{labels}. Point `train` at the folder that has the classes directly inside it."
        )
    folders = [path.name for path in root.iterdir() if path.is_dir() and is_visible(path.name)]
    empty = [name for name in folders if clean(name) not in labels]
    if empty:
        warnings.warn(
            f"These folders in {root} hold no images, so they are not taken as classes unless a "
            f"checkpoint lists them: {sorted(empty)}.",
            stacklevel=1,
        )
    classes: dict[str, str] = {}
    for label in labels:
        seen = as_seen(label)
        key = seen.casefold() if len(seen) > 1 else seen  # "A" and "a" are two letters
        first = classes.setdefault(key, label)
        if as_seen(first) != seen:
            raise UsageError(
                f"The folders {first!r} and {label!r} in {root} differ in letter case only. "
                "Merge them if they are one class, or else rename one."
            )
    return list(classes.values())


def _lone_splits(root: Path, entries: list[Entry]) -> Iterator[str]:
    """Yield a message for each class folder that looks like a split. Among many, "train" is likely a vehicle."""
    labels = sorted({entry.label for entry in entries})
    for label in labels:
        is_split = label.casefold() in ("test", "testing", "val", "validation")
        if SPLIT_NAMES.get(label.casefold()) == "train":
            paths = [entry.name.split("/") for entry in entries if entry.label == label]
            is_split = min(map(len, paths)) > 2 and len({path[1] for path in paths}) > 1
            # Every class may be sorted into subfolders, as by source.
            if len(labels) > 3 and all(entry.name.count("/") > 1 for entry in entries):
                is_split = False
        if is_split:
            yield (
                f"{root / label} looks like a split, and not like a class. Move it out, or point "
                "`train` at the folder that has the classes directly inside it. If it is a class, "
                "give it a longer name."
            )


def _are_splits(labels: list[str], with_own_images: set[str]) -> bool:
    """Return whether the folders' names stand for two or more splits.

    "valid" names a split. So does "seg_train", if it holds nothing but subfolders.
    """
    words: list[str] = []
    for label in labels:
        name = label.casefold()
        words += [name] if label in with_own_images else re.findall("[a-z]+", name)
    return len({SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES}) > 1
