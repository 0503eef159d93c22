"""Images with foreground masks and a table of labels: the plant and the typing experiments of the FaX paper."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch.utils.data import Dataset

from lightning_fax._core.checks import UsageError, count
from lightning_fax.recipes import _image_files as files
from lightning_fax.recipes._image_data import ImageData
from lightning_fax.recipes._label_table import read_table

_SPLITS = {"train": "train", "training": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
_WHOLE_NUMBER = re.compile(r"\+?(\d+)(?:[.,]0{1,2})?")  # 3, or 3.0 as a spreadsheet saves it


@dataclass(frozen=True)
class _Entry:
    name: str
    image: Path
    mask: Path
    label: str
    split: str
    covariate: int | None


class MaskedImages(ImageData):
    """Samples are (image, label, mask), or (image, label, one-hot covariate, mask). Images are in [0, 1].

    Use them with `focus.Foreground(mask_key=-1)` and `drop_keys=[-1]`.

    Args:
        root: A folder with `labels.csv`, `images/` and `masks/`. The table has the columns `file` (a path under
            `images/`) and `label`, and may have `split` (train, val or test). A mask has its image's path, with any
            extension.
        covariate: The name of a column of whole numbers, such as an age, to give the model as a one-hot vector.
        covariate_size: That vector's length.
        backgrounds: A folder of photos. Each training foreground is then pasted on a random one. Held-out images keep
            their own backgrounds.
        masks: Whether samples end with their mask. Turn it off for a run without FaX, such as SelMix.
        options: `image_size`, `flip`, `val_share`, `test_share`, `batch_size`, `num_workers` and `seed`.
    """

    def __init__(
        self,
        root: str,
        *,
        covariate: str | None = None,
        covariate_size: int = 0,
        backgrounds: str | None = None,
        masks: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.root, self.covariate, self.backgrounds, self.masks = root, covariate, backgrounds, masks
        self.covariate_size = count("covariate_size", covariate_size) if covariate else 0
        self._entries: list[_Entry] = []

    def setup(self, stage: str) -> None:
        if not self._entries:
            self._entries = self._read_entries(files.existing_folder(self.root))
        if stage == "fit" or self.class_names is None:
            spellings = {entry.label.casefold(): entry.label for entry in self._entries[::-1] if entry.split == "train"}
            self.class_names = [spellings[key] for key in sorted(spellings, key=lambda k: (len(k) * k.isdigit(), k))]

    def _is_given(self, split: str) -> bool:
        return any(entry.split == split for entry in self._entries)

    def _images(self, split: str, augment: bool) -> Dataset:
        entries = [entry for entry in self._entries if entry.split == split]
        if not entries:
            raise UsageError(f"The label table in {self.root} has no row whose `split` is {split}.")
        photos = files.images_under(Path(self.backgrounds).expanduser()) if self.backgrounds and augment else []
        if self.backgrounds and augment and not photos:
            raise UsageError(f"`backgrounds` ({self.backgrounds}) holds no images.")
        targets = [self._index_of(entry.label, str(entry.image)) for entry in entries]
        return _Samples(entries, targets, photos, self.covariate_size, self.image_size, augment, self.flip, self.masks)

    def _read_entries(self, root: Path) -> list[_Entry]:
        table, images, masks = root / "labels.csv", _Finder(root / "images"), _Finder(root / "masks")
        columns = ["file", "label", *([self.covariate] if self.covariate else [])]
        entries: dict[Path, _Entry] = {}
        for line, row in read_table(table, columns, ["split"]).items():
            where = f"{table}, line {line}"
            image = images.find(row["file"], where)
            name = files.clean(image.relative_to(images.root).as_posix())
            mask = masks.find(name, where)
            if image in entries:
                raise UsageError(f"{where}: {row['file']} is listed twice. Keep one row for each image.")
            if (size := files.upright_size(mask)) != (expected := files.upright_size(image)):
                raise UsageError(
                    f"The mask {mask} is {size} pixels, but its image is {expected}. Make them the same size."
                )
            if (split := _SPLITS.get(row.get("split", "train").casefold())) is None:
                raise UsageError(f"{where}: `split` is {row['split']!r}. Write train, val or test.")
            label = number[1] if (number := _WHOLE_NUMBER.fullmatch(row["label"])) else row["label"]
            entries[image] = _Entry(name, image, mask, label, split, self._covariate_of(row, where))
        return [entries[image] for image in sorted(entries)]  # the order of the rows must not change the split

    def _covariate_of(self, row: dict[str, str], where: str) -> int | None:
        if self.covariate is None:
            return None
        number = _WHOLE_NUMBER.fullmatch(row[self.covariate])
        if not number or int(number[1]) >= self.covariate_size:
            raise UsageError(
                f"{where}: `{self.covariate}` is {row[self.covariate]!r}. It must be a whole number from 0 to "
                f"{self.covariate_size - 1}; `covariate_size` sets that range."
            )
        return int(number[1])


class _Finder:
    """Finds a file by its path, or else by that path in any letter case and with any extension, or none."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._exact: dict[str, Path] = {}
        self._loose: dict[str, list[Path]] = defaultdict(list)
        for path in files.images_under(root):
            name = PurePosixPath(files.clean(path.relative_to(root).as_posix()))
            self._exact[str(name)] = path
            self._loose[str(name.with_suffix("")).casefold()].append(path)

    def find(self, written: str, where: str) -> Path:
        name = PurePosixPath(files.clean(written).replace("\\", "/"))
        if str(name) in self._exact:
            return self._exact[str(name)]
        stem = name.parent / name.stem if files.is_image_file(name.name) else name
        found = self._loose.get(str(stem).casefold(), [])
        if len(found) != 1:
            problem = f"fits several files, {[path.name for path in found]}," if found else "is missing"
            raise UsageError(f"{where}: {written} {problem} in {self.root}. Correct the row, or the files.")
        return found[0]


@dataclass
class _Samples(Dataset):
    entries: list[_Entry]
    targets: list[int]
    photos: list[Path]
    covariate_size: int
    size: int
    augment: bool
    flip: bool
    masks: bool

    @property
    def names(self) -> list[str]:
        return [entry.name for entry in self.entries]

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        entry = self.entries[index]
        planes = torch.cat([files.read_image(entry.image), files.read_mask(entry.mask).to(torch.uint8) * 255])
        planes = files.to_square(planes, self.size, augment=self.augment, flip=self.flip)
        image, mask = planes[:3], planes[3:] > 0.5
        if self.photos:
            photo = files.read_image(self.photos[int(torch.randint(len(self.photos), ()))])
            image = image.where(mask, files.to_square(photo, self.size, augment=True, flip=True))
        one_hot = [] if entry.covariate is None else [(torch.arange(self.covariate_size) == entry.covariate).float()]
        return image, self.targets[index], *one_hot, *[mask] * self.masks
