"""Images with foreground masks and a table of labels: the plant and the typing experiments of the FaX paper."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning_fax._util.checks import UsageError, count
from lightning_fax.recipes._finder import Finder
from lightning_fax.recipes._image_files import upright_size
from lightning_fax.recipes._image_set import Entry, ImageSet
from lightning_fax.recipes._image_table import ImageTable
from lightning_fax.recipes._label_table import whole_number
from lightning_fax.recipes._listing import existing_folder, images_under


class MaskedImages(ImageTable):
    """Samples are (image, label, mask), or (image, label, one-hot covariate, mask). Images are in [0, 1].

    Use them with `focus.Foreground(mask_key=-1)` and `drop_keys=[-1]`. Crops and flips move image and mask together.

    Foreground is whatever is not black or transparent. In a lossy file, it is what is brighter than half the brightest
    pixel. A palette mask without black has its ground at index 0, and one whose black part could be the object is
    refused. An empty mask gives a warning. If a test image lacks its mask, the test data has no focused view.

    Args:
        root: A folder with `labels.csv`, `images/` and `masks/`. The table has the columns `file` (a path under
            `images/`) and `label`, and may have `split` (train, val or test). A mask has its image's path, with any
            extension. The rows whose split is test need no masks.
        covariate: The name of a column of whole numbers, such as an age, to give the model as a one-hot vector.
        covariate_size: That vector's length.
        backgrounds: A folder of photos. Each training foreground is then pasted on a random one. Held-out images keep
            their own backgrounds.
        masks: Whether samples end with their mask. Turn it off for a run without FaX, such as SelMix.
        table: The table's name in ``root``.
        mask_suffix: What a mask's name has after its image's, such as "_segmentation".
        options: Those of ``ImageTable``, such as `label_column`, `keep_together` and `image_size`.

    Raises:
        ValueError: As `ImageTable` does, and if a mask is missing or has another size than its image.

    Examples:
        >>> import tempfile
        >>> from lightning_fax.recipes import DigitsOnPhotos
        >>> root = tempfile.mkdtemp()
        >>> DigitsOnPhotos(root, per_class=8).prepare_data()  # writes labels.csv, images/ and masks/
        >>> data = MaskedImages(root, image_size=16)
        >>> data.setup("fit")
        >>> image, label, mask = data.train_dataloader().dataset[0]
        >>> mask.shape[-2:]
        torch.Size([16, 16])
    """

    def __init__(
        self,
        root: str,
        *,
        covariate: str | None = None,
        covariate_size: int = 0,
        backgrounds: str | None = None,
        masks: bool = True,
        table: str = "labels.csv",
        mask_suffix: str = "",
        **options: Any,
    ) -> None:
        super().__init__("images", table, **options)
        self.mask_suffix = mask_suffix
        self.root = root
        self.covariate = covariate
        self.backgrounds = backgrounds
        self.masks = masks
        self.covariate_size = count("covariate_size", covariate_size) if covariate else 0

    def _paths(self) -> tuple[Path, Path]:
        root = existing_folder(self.root)
        return root / "images", root / self.table

    def _images(self, split: str, augment: bool) -> ImageSet:
        photos = []
        if self.backgrounds and augment:
            folder = existing_folder(self.backgrounds)
            photos = [folder / name for name in images_under(folder)]
            if not photos:
                raise UsageError(f"`backgrounds` ({self.backgrounds}) holds no images.")
        images = super()._images(split, augment)
        # A batch cannot mix samples with and without a mask.
        if any(entry.mask is None for entry in images.entries):
            images.entries = [replace(entry, mask=None) for entry in images.entries]
        return replace(images, photos=photos, covariate_size=self.covariate_size, masks=self.masks)

    def _read_entries(self) -> list[Entry]:
        rows = self._read_rows(*[self.covariate] if self.covariate else [])
        folder = existing_folder(self.root) / "masks"
        needed = [
            entry.split != "test" and bool(self.masks or self.backgrounds) for entry, _, _ in rows
        ]
        masks = Finder(folder) if any(needed) or (self.masks and folder.is_dir()) else None
        return [
            replace(
                entry,
                mask=self._mask_of(entry, masks, need, where),
                covariate=self._covariate_of(row, where),
            )
            for (entry, row, where), need in zip(rows, needed, strict=True)
        ]

    def _mask_of(
        self, entry: Entry, masks: Finder | None, needed: bool, where: str
    ) -> Path | None:
        stem, _, extension = entry.name.rpartition(".")
        name = f"{stem}{self.mask_suffix}.{extension}"
        if masks is None or not (needed or masks.matches(name)):
            return None
        _, mask = masks.find(name, where, anywhere=False)
        size = upright_size(mask)
        expected = upright_size(entry.image)
        if size != expected:
            raise UsageError(
                f"The mask {mask} is {size} pixels, but its image is {expected}. Make them the "
                "same size."
            )
        return mask

    def _covariate_of(self, row: dict[str, str], where: str) -> int | None:
        if self.covariate is None:
            return None
        number = whole_number(row[self.covariate])
        if not number or int(number) >= self.covariate_size:
            raise UsageError(
                f"{where}: `{self.covariate}` is {row[self.covariate]!r}. It must be a whole "
                f"number from 0 to {self.covariate_size - 1}; `covariate_size` sets that range."
            )
        return int(number)
