"""Images with foreground masks and a table of labels: the plant and the typing experiments of the FaX paper."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from lightning_fax._core.checks import UsageError, count
from lightning_fax.recipes._image_data import ImageData
from lightning_fax.recipes._image_files import upright_size
from lightning_fax.recipes._image_set import Entry, ImageSet
from lightning_fax.recipes._label_table import is_missing, read_table, whole_number
from lightning_fax.recipes._listing import (
    SPLIT_NAMES,
    as_seen,
    clean,
    existing_folder,
    folded,
    images_under,
    is_image_file,
)

_Entry = Entry  # as the first release's pickles name it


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
        self._entries: list[Entry] = []

    def setup(self, stage: str) -> None:
        if not self._entries:
            self._entries = self._read_entries(existing_folder(self.root))
        if stage == "fit" or self.class_names is None:
            spellings = {folded(entry.label): entry.label for entry in self._entries[::-1] if entry.split == "train"}
            self.class_names = [spellings[key] for key in sorted(spellings, key=lambda k: (len(k) * k.isdigit(), k))]

    def _is_given(self, split: str) -> bool:
        return any(entry.split == split for entry in self._entries)

    def _listed(self, split: str) -> list[Entry]:
        if not self._is_given(split):
            raise UsageError(f"The label table in {self.root} has no row whose `split` is {split}.")
        return [entry for entry in self._entries if entry.split == split]

    def _images(self, split: str, augment: bool) -> ImageSet:
        photos = []
        if self.backgrounds and augment:
            folder = existing_folder(self.backgrounds)
            if not (photos := [folder / name for name in images_under(folder)]):
                raise UsageError(f"`backgrounds` ({self.backgrounds}) holds no images.")
        images = super()._images(split, augment)
        return replace(images, photos=photos, covariate_size=self.covariate_size, masks=self.masks)

    def _read_entries(self, root: Path) -> list[Entry]:
        table, images, masks = root / "labels.csv", _Finder(root / "images"), _Finder(root / "masks")
        columns = ["file", "label", *([self.covariate] if self.covariate else [])]
        entries: dict[Path, Entry] = {}
        for line, row in read_table(table, columns, ["split"]).items():
            where = f"{table}, line {line}"
            image = images.find(row["file"], where)
            name = clean(image.relative_to(images.root).as_posix())
            mask = masks.find(name, where)
            if image in entries:
                raise UsageError(f"{where}: {row['file']} is listed twice. Keep one row for each image.")
            if (size := upright_size(mask)) != (expected := upright_size(image)):
                raise UsageError(
                    f"The mask {mask} is {size} pixels, but its image is {expected}. Make them the same size."
                )
            if (split := SPLIT_NAMES.get(row.get("split", "train").casefold())) is None:
                raise UsageError(f"{where}: `split` is {row['split']!r}. Write train, val or test.")
            if is_missing(row["label"]):
                raise UsageError(f"{where}: the label {row['label']} marks a missing value. Fill it in, or rename it.")
            label = whole_number(row["label"]) or as_seen(row["label"])
            entries[image] = Entry(name, image, mask, label, split, self._covariate_of(row, where))
        return sorted(entries.values(), key=lambda entry: entry.name.split("/"))  # whatever the order of the rows

    def _covariate_of(self, row: dict[str, str], where: str) -> int | None:
        if self.covariate is None:
            return None
        number = whole_number(row[self.covariate])
        if not number or int(number) >= self.covariate_size:
            raise UsageError(
                f"{where}: `{self.covariate}` is {row[self.covariate]!r}. It must be a whole number from 0 to "
                f"{self.covariate_size - 1}; `covariate_size` sets that range."
            )
        return int(number)


class _Finder:
    """Finds a file by its path, or else by that path in any letter case and with any extension, or none."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._exact: dict[str, Path] = {}
        self._loose: dict[str, list[Path]] = defaultdict(list)
        for found in images_under(root):
            name, path = PurePosixPath(clean(found)), root / found
            self._exact[str(name)] = path
            self._loose[str(name.with_suffix("")).casefold()].append(path)

    def find(self, written: str, where: str) -> Path:
        name = PurePosixPath(clean(written).replace("\\", "/"))
        if str(name) in self._exact:
            return self._exact[str(name)]
        stem = name.parent / name.stem if is_image_file(name.name) else name
        found = self._loose.get(str(stem).casefold(), [])
        if len(found) != 1:
            problem = f"fits several files, {[path.name for path in found]}," if found else "is missing"
            raise UsageError(f"{where}: {written} {problem} in {self.root}. Correct the row, or the files.")
        return found[0]
